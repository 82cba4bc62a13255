package resize_test

import (
	"strings"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestExpansionsAndChangesHaveTimeLimitsOfTheirOwnUnlessTimeoutIsGiven(t *testing.T) {
	for flags, hours := range map[string][]int{
		"--resize-timeout=1h --modify-timeout=2h":                      {1, 2},
		"--resize-timeout=2h --modify-timeout=1h":                      {2, 1},
		"--resize-timeout=1h --modify-timeout=2h --timeout=3h":         {3, 3},
		"--resizer-timeout=4h --resize-timeout=1h --modify-timeout=9h": {4, 4},
	} {
		t.Run(flags, func(t *testing.T) {
			b := newBed(t, testdriver.CapExpand|testdriver.CapModify, strings.Fields(flags)...)
			b.AttributesClass("gold")
			b.Resize(b.claim, "2Gi")
			b.ChangeClass(b.claim, "gold")
			limitOf := func(method testdriver.Method) int {
				call := b.WaitCalls(method, 1)[0]
				return int(call.Deadline.Sub(call.Start).Round(time.Hour).Hours())
			}
			expect(b, "the limits in hours", hours, []int{limitOf(testdriver.Expand), limitOf(testdriver.Modify)})
		})
	}
}
