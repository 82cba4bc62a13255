package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

var cluster = harness.Share(controlPlane())

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

// shortRun has ten kills, which bring each kind of disturbance.
func shortRun(t *testing.T, edit func(*config)) *report {
	t.Parallel()
	cfg := defaults()
	cfg.seed, cfg.lifecycles, cfg.kills, cfg.workers = 1, 80, 10, 60
	edit(&cfg)
	report := run(t, cluster.Cluster(t), cfg)
	t.Log(report)
	if report.counts["kills"] != cfg.kills || report.counts["lifecycles"] != cfg.lifecycles {
		t.Fatal("the run did less than it was asked to")
	}
	return report
}

func TestNothingIsLostStuckOrSilentlyLeakedUnderChaos(t *testing.T) {
	report := shortRun(t, func(cfg *config) { cfg.lifecycles = 100 })
	dangers := []string{countExpansions, countRelabels, countSnapshots, countRestores, countWithSource}
	if harness.HasAttributesClasses() {
		dangers = append(dangers, countChanges)
	}
	expectCleanWith(t, report, dangers...)
}

func TestUpstreamsRBACIsEnoughUnderChaos(t *testing.T) {
	expectCleanWith(t, shortRun(t, func(cfg *config) { cfg.seed, cfg.upstreamRBAC = 2, true }))
}

// expectCleanWith also checks that the run met each of the dangers that a plain run lacks, and some more.
func expectCleanWith(t *testing.T, report *report, more ...string) {
	t.Helper()
	if !report.clean() {
		t.Error("the run was not clean")
	}
	for _, what := range append(more,
		"journals deleted: provisioner", "journals restored: provisioner", countRetained, countRemade, countKeptShared, countRollbacks,
	) {
		if report.counts[what] == 0 {
			t.Errorf("the run had no %s", what)
		}
	}
}

func TestNothingIsRetainedOrGivenUpUnderPlainChaos(t *testing.T) {
	if !shortRun(t, func(cfg *config) { cfg.plain = true }).clean() {
		t.Fatal("the run was not clean")
	}
}

func TestThePlainChaosLeaksWithoutTheJournal(t *testing.T) {
	// Without the journal a claim may also be stuck for good, which is not worth a long wait.
	// Only the volume of a claim that is gone counts here.
	report := shortRun(t, func(cfg *config) { cfg.plain, cfg.journal, cfg.patience = true, "off", 15*time.Second })
	if len(report.problems[misjudged]) > 0 {
		t.Error("the audit did not find just those leaks")
	}
	if !slices.ContainsFunc(report.problems[leaked], func(leak string) bool { return strings.Contains(leak, string(abandoned)) }) {
		t.Fatal("no leak was found, so a clean run proves nothing")
	}
}
