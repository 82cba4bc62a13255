package main

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// shortRun takes a control plane of its own, as a long run does. Its ten kills bring each kind of disturbance.
func shortRun(t *testing.T, journal string, patience time.Duration) *report {
	t.Parallel()
	c, err := harness.Start(t.Context(), controlPlane())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Stop)
	cfg := defaults()
	cfg.seed, cfg.lifecycles, cfg.kills, cfg.workers, cfg.journal = 1, 120, 10, 60, journal
	cfg.patience = patience
	report := run(t, c, cfg)
	t.Log(report)
	if report.counts["kills"] != cfg.kills || report.counts["lifecycles"] != cfg.lifecycles {
		t.Fatal("the run did less than it was asked to")
	}
	return report
}

func TestNothingIsLeakedLostOrStuckUnderChaos(t *testing.T) {
	if !shortRun(t, "required", defaults().patience).clean() {
		t.Fatal("the run was not clean")
	}
}

func TestTheSameChaosLeaksWithoutTheJournal(t *testing.T) {
	// Without the journal a claim may also be stuck for good, which is not worth a long wait.
	// Only the volume of a claim that is gone counts here.
	leaks := shortRun(t, "off", 15*time.Second).problems[leaked]
	if !slices.ContainsFunc(leaks, func(leak string) bool { return strings.Contains(leak, string(abandoned)) }) {
		t.Fatal("no leak was found, so a clean run proves nothing")
	}
}
