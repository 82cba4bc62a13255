// Command bench measures the built sidecar on a real control plane and, with PEER_BIN,
// upstream's sidecars in turns with it. It writes results.json, results.md and chart.svg.
//
// Each scenario has its own control plane, with only the controllers that bind and protect volumes. The contenders take
// turns in alternating order, all with leader election. Upstream's processes are summed.
//
// Requests come from the API server's audit log, Leases apart; calls from the driver; CPU and memory from the kernel.
// All include the start and one warm-up volume, which the time does not. Unless a scenario is about the audit, the driver
// does not list its volumes, so no contender compares its attachments with them.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

type config struct {
	scenarios, contenders, args, out, profiles            string
	repeats, volumes, few, seeded, nodes, listed, waiting int
	snapshotted                                           int
	hold, idle, rest, slowCall, down, copying             time.Duration
	election                                              bool
}

func parseFlags(args []string) config {
	var c config
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.StringVar(&c.scenarios, "scenarios", "burst,footprint", `a comma list, or "all", of: `+strings.Join(scenarioNames(), ", "))
	flags.StringVar(&c.contenders, "contenders", "",
		"a comma list of outrigger, tuned and default (both upstream); by default Outrigger and, with PEER_BIN, the scenario's rival")
	flags.IntVar(&c.repeats, "repeats", 3, "runs of each contender in each scenario")
	flags.IntVar(&c.volumes, "volumes", 500, "volumes in burst, no-attach, memory, queueing, refusing and the dead class of two-classes")
	flags.IntVar(&c.snapshotted, "snapshotted", 300, "volumes in all-burst")
	flags.IntVar(&c.few, "few", 100, "volumes in single, slow, chart-slow, two-classes, default-flags and audit")
	flags.IntVar(&c.seeded, "seeded", 10000, "volumes in the footprints and foreign")
	flags.IntVar(&c.nodes, "nodes", 1000, "nodes in the footprints, foreign and outage")
	flags.IntVar(&c.listed, "listed", 100000, "volumes that the backend has in audit")
	flags.IntVar(&c.waiting, "waiting", 5000, "claims in outage")
	flags.DurationVar(&c.down, "down", 5*time.Minute, "how long the backend is down in outage")
	flags.DurationVar(&c.hold, "hold", 20*time.Second, "how long the footprints and foreign run")
	flags.DurationVar(&c.idle, "idle", time.Minute, "how long idle runs")
	flags.DurationVar(&c.rest, "rest", 75*time.Second, "how long memory waits after each burst")
	flags.DurationVar(&c.slowCall, "slow-call", 2*time.Second, "how long a slow backend takes for a call")
	flags.DurationVar(&c.copying, "copying", 3*time.Minute, "how long the copy takes in long-copy")
	flags.BoolVar(&c.election, "election", true, "pass --leader-election to every contender")
	flags.StringVar(&c.args, "args", "", "more flags for Outrigger, separated by spaces")
	flags.StringVar(&c.out, "out", "dist/bench", "the folder for the results")
	flags.StringVar(&c.profiles, "profiles", "", "a folder for Outrigger's CPU and heap profiles; taking them costs it a little")
	_ = flags.Parse(args) // It exits on an error.
	return c
}

func main() {
	cfg := parseFlags(os.Args[1:])
	os.Exit(harness.Program(func(ctx context.Context) error {
		results, err := measure(ctx, cfg)
		if len(results.Runs) == 0 {
			return err
		}
		// What was measured before a failure is still worth having.
		fmt.Print(results.markdown())
		return errors.Join(err, results.save(cfg.out))
	}))
}

func measure(ctx context.Context, cfg config) (*results, error) {
	all := newResults()
	names := strings.Split(cfg.scenarios, ",")
	if cfg.scenarios == "all" {
		names = scenarioNames()
	}
	if min(cfg.repeats, cfg.volumes, cfg.snapshotted, cfg.few, cfg.seeded, cfg.nodes, cfg.listed, cfg.waiting) < 1 || cfg.idle <= 0 {
		return all, errors.New("-repeats, -idle and every size must be positive")
	}
	var benches []*bench
	for _, name := range names {
		b, err := newBench(cfg, name)
		if err != nil {
			return all, err
		}
		benches = append(benches, b.perControlPlane()...)
	}
	for _, b := range benches {
		err := harness.RunAlone(ctx, b.controlPlane(), func(t harness.T, c *harness.Cluster) {
			b.run(t, c, all)
		})
		if err != nil {
			return all, fmt.Errorf("%s: %w", b.name, err)
		}
	}
	return all, nil
}

func scenarioNames() []string { return slices.Sorted(maps.Keys(scenarios())) }
