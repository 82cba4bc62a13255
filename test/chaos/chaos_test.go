package main

import (
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// shortRun takes a control plane of its own, as a long run does. Its ten kills bring each kind of disturbance.
func shortRun(t *testing.T, journal string) *report {
	t.Parallel()
	c, err := harness.Start(t.Context(), controlPlane())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Stop)
	cfg := defaults()
	cfg.seed, cfg.lifecycles, cfg.kills, cfg.workers, cfg.journal = 1, 120, 10, 60, journal
	report := run(t, c, cfg)
	t.Log(report)
	if report.counts["kills"] != cfg.kills || report.counts["lifecycles"] != cfg.lifecycles {
		t.Fatal("the run did less than it was asked to")
	}
	return report
}

func TestNothingIsLeakedLostOrStuckUnderChaos(t *testing.T) {
	if !shortRun(t, "required").clean() {
		t.Fatal("the run was not clean")
	}
}

func TestTheSameChaosLeaksWithoutTheJournal(t *testing.T) {
	if len(shortRun(t, "off").problems[leaked]) == 0 {
		t.Fatal("no leak was found, so a clean run proves nothing")
	}
}
