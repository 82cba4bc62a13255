// Package e2e_test checks what the built sidecar does for its users, against a real control plane.
package e2e_test

import (
	"os"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

var cluster = harness.Share(harness.Options{APIServerArgs: []string{"--feature-gates=" + gates()}})

func gates() string {
	if harness.Since("1.33") {
		return "CrossNamespaceVolumeDataSource=true,MutableCSINodeAllocatableCount=true"
	}
	return "CrossNamespaceVolumeDataSource=true"
}

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }
