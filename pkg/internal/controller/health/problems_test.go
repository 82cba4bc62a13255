package health

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
)

func TestWhatAClaimIsTold(t *testing.T) {
	for name, tt := range map[string]struct {
		reported           []driver.Problem
		warning, condition string
	}{
		"degraded": {
			[]driver.Problem{degraded, degraded}, "pv is degraded (ReplicaDown: 1 of 3 replicas is down). Back up",
			"[{Degraded ReplicaDown 1 of 3 replicas is down}]",
		},
		"the worst first": {
			[]driver.Problem{{Status: driver.Inaccessible}, lost}, "pv has lost data, or may have (BadBlocks). Keep its snapshots",
			"[{DataLoss BadBlocks } {Inaccessible Unspecified }]",
		},
		"a condition": {
			[]driver.Problem{{Status: driver.Abnormal, Message: "path\n\x1b[31m100%s\u202e gone."}}, "pv is not healthy (path [31m100%s gone). ",
			"[{Degraded VolumeConditionAbnormal path [31m100%s gone.}]",
		},
		"a later status": {[]driver.Problem{{Status: driver.Abnormal, Reason: "Multipath"}}, "pv is not healthy (Multipath). ", "[]"},
		"a reason that Kubernetes refuses": {
			[]driver.Problem{{Status: driver.Degraded, Reason: "disk-3 slow", Message: "now"}}, "pv is degraded (disk-3 slow now). ",
			"[{Degraded Unspecified disk-3 slow now}]",
		},
	} {
		all := tidy(tt.reported)
		if got := all.warning("pv"); !strings.Contains(got, tt.warning) {
			t.Errorf("%s: the Warning is %q, want %q in it", name, got, tt.warning)
		}
		if got := fmt.Sprint(all.conditions()); got != tt.condition {
			t.Errorf("%s: the conditions are %s, want %s", name, got, tt.condition)
		}
	}
}

func TestADriversTextIsCutToSizeAndTheAdviceStays(t *testing.T) {
	var reported []driver.Problem
	for i := range 40 {
		reported = append(reported, driver.Problem{Status: driver.Degraded, Reason: fmt.Sprint("R", i), Message: strings.Repeat("é", 5000)})
	}
	all := tidy(append(reported, driver.Problem{Status: driver.DataLoss, Reason: strings.Repeat("R", 300)}))
	warning := all.warning(strings.Repeat("p", 253))
	if len(warning) > 1024 || !utf8.ValidString(warning) || !strings.HasSuffix(warning, "deleting it can delete the data.") {
		t.Errorf("the Warning has %d bytes: %s", len(warning), warning)
	}
	isTooLong := func(p driver.Problem) bool { return len(p.Reason) > 256 || len(p.Message) > 1024 }
	if len(all) != 16 || all[0].Status != driver.DataLoss || slices.ContainsFunc(all, isTooLong) {
		t.Errorf("%d problems: %.200v", len(all), all)
	}
}
