// Command chaos takes random volumes through their lives under two replicas of the sidecar,
// while it kills and pauses them and makes the driver and the API server misbehave.
// It fails if a volume or a snapshot is lost, stuck, or leaked without a Warning. report.go has the kinds of finding.
//
//	go run ./test/chaos -seed 7 -lifecycles 5000 -kills 200 -logs dist/chaos
//	go run ./test/chaos -seed 7 -upstream-rbac         # the journals are Leases, and no audit runs
//	go run ./test/chaos -seed 7 -plain                 # must neither retain nor give up a volume
//	go run ./test/chaos -seed 7 -plain -journal off    # must report leaks
//
// The seed fixes each lifecycle's habit and fate, and the order of kills and disturbances. It cannot fix their
// timing, so keep -logs to study a failure. The Lease is short: on a busy machine, raise -lease.
//
// Three kills in four hit the leader inside a call or a write. Every second kill brings a SIGSTOP, a lagging watch, an API
// outage or a restart of the driver. Unless the run is plain, every fourth deletes or restores the journals, and every eighth
// is a rollback, in which a stand-in for upstream deletes each Released PV that has the policy Delete.
//
// The run excuses only what no sidecar can prevent:
//
//   - A release while no Outrigger leads. Upstream would erase shared storage then, so a rollback waits until the PVs of
//     deleted claims are released, and no claim on shared storage is made again until it is over.
//   - Data that no PV names. The run stops looking at a claim's data once that is deleted, unless its user retained
//     the volume, and it never uses a retained name again.
//   - A journal that goes together with its leader. Nothing is killed until the leader has written it again. If that leader
//     loses its Lease all the same, the volumes of the open records are counted apart, and not as leaked.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

type config struct {
	seed                       uint64
	lifecycles, kills, workers int
	journal, logs              string
	// plain leaves out all that gives the sidecar a reason to retain or give up a volume.
	plain bool
	// upstreamRBAC leaves the sidecar no ConfigMap, and so no audit.
	upstreamRBAC bool
	// lease scales every other interval of the run.
	lease, patience time.Duration
}

func defaults() config {
	return config{lifecycles: 500, kills: 20, workers: 200, journal: "auto", lease: 2 * time.Second, patience: 3 * time.Minute}
}

// controlPlane spares the CPU, which bounds a long run.
func controlPlane() harness.Options {
	return harness.Options{NoCollectors: true, BinderSync: 10 * time.Second, APIServerArgs: []string{"--enable-priority-and-fairness=false"}}
}

func main() {
	cfg := defaults()
	flag.Uint64Var(&cfg.seed, "seed", uint64(time.Now().Unix()), "seed of every random choice")
	flag.IntVar(&cfg.lifecycles, "lifecycles", cfg.lifecycles, "number of lifecycles")
	flag.IntVar(&cfg.kills, "kills", cfg.kills, "number of SIGKILLs, spread over the lifecycles")
	flag.IntVar(&cfg.workers, "workers", cfg.workers, "lifecycles under way at one time")
	flag.StringVar(&cfg.journal, "journal", cfg.journal, "the sidecar's --journal; with off the run should report leaks")
	flag.BoolVar(&cfg.plain, "plain", false, "plain disks, untouched journals and no rollback; no volume may be retained or given up")
	flag.BoolVar(&cfg.upstreamRBAC, "upstream-rbac", false, "only upstream's rights: Leases hold the journals, and no audit runs")
	flag.DurationVar(&cfg.lease, "lease", cfg.lease, "the lease duration, in whole seconds; timeouts follow from it")
	flag.DurationVar(&cfg.patience, "patience", cfg.patience, "how long a lifecycle may take before it counts as stuck")
	flag.StringVar(&cfg.logs, "logs", "", "a folder for the sidecars' logs, the driver's calls and the API writes")
	flag.Parse()

	os.Exit(harness.Program(func(ctx context.Context) error {
		if cfg.lifecycles < 1 || cfg.workers < 1 || cfg.kills < 0 || cfg.kills > cfg.lifecycles || cfg.lease < time.Second {
			return errors.New("-lifecycles and -workers must be positive, -kills between 0 and -lifecycles, and -lease at least 1s")
		}
		fmt.Printf("seed %d: %d lifecycles, %d kills, journal %s, plain %t, upstream's RBAC %t\n",
			cfg.seed, cfg.lifecycles, cfg.kills, cfg.journal, cfg.plain, cfg.upstreamRBAC)
		return harness.RunAlone(ctx, controlPlane(), func(t harness.T, c *harness.Cluster) {
			report := run(t, c, cfg)
			fmt.Print(report)
			if !report.clean() {
				t.Errorf("seed %d: the run was not clean; -logs keeps the evidence", cfg.seed)
			}
		})
	}))
}
