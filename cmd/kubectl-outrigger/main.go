// Command kubectl-outrigger is the operator's tool: `kubectl outrigger`.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/csi-outrigger/outrigger/pkg/plugin"
)

// version is set by the linker.
var version = "dev"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal lets a command clean up. The second ends it.
	context.AfterFunc(ctx, stop)
	os.Exit(plugin.Run(ctx, version, os.Args, os.Stdin, os.Stdout, os.Stderr))
}
