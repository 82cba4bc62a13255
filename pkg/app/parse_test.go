package app

import (
	"fmt"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

func TestAProgramsNameChoosesItsRoleUnlessAFlagDoes(t *testing.T) {
	for line, want := range map[string]string{
		"outrigger":                              "[provisioner attacher] liveness= http=",
		"csi-provisioner":                        "[provisioner] liveness= http=",
		"csi-attacher --http-endpoint=:1":        "[attacher] liveness= http=:1",
		"csi-resizer --workers=5":                "[resizer] liveness= http=",
		"csi-snapshotter":                        "[snapshotter] liveness= http=",
		"csi-recycler":                           "[provisioner attacher] liveness= http=",
		"csi-attacher --controllers=resizer":     "[resizer] liveness= http=",
		"csi-external-health-monitor-controller": "[healthmonitor] liveness= http=",
		"livenessprobe":                          "[none] liveness=:9808 http=",
		"livenessprobe --health-port=1":          "[none] liveness=:1 http=",
		"livenessprobe --http-endpoint=:1":       "[none] liveness=:1 http=",
		"livenessprobe --metrics-address=:1":     "[none] liveness=:9808 http=",
		"livenessprobe --controllers=attacher":   "[attacher] liveness= http=",
	} {
		words := strings.Fields(line)
		o, err := parseOptions(roles.All(), words[0], words[1:])
		if got := fmt.Sprintf("%v liveness=%s http=%s", o.controllers, o.liveness.endpoint, o.http.endpoint); err != nil || got != want {
			t.Errorf("%s: got %q (%v), want %q", line, got, err, want)
		}
	}
}
