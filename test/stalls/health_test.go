package stalls_test

import (
	"strings"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func storedByHealthMonitor() stored {
	return stored{[]string{"report.SetStatusLine"}, func(b *bed) storedOn {
		c, pv := b.bound("data")
		handle := pv.Spec.CSI.VolumeHandle
		b.Driver.SetCapabilities(everyCall | testdriver.CapGetHealth)
		b.Driver.SetHealth(handle, testdriver.Degraded("ReplicaDown", driverWords))
		b.NewSidecar(harness.SidecarOptions{
			Account: b.Account(harness.OutriggerRBAC(wellknown.RoleHealthMonitor)),
			Args:    []string{"--controllers=healthmonitor", "--monitor-interval=100ms"},
		}).Start()
		shows := func() bool { return strings.Contains(pv.Status.Message, driverWords) }
		return storedOn{pv, shows, func() { b.Driver.SetHealth(handle) }, func() { b.Delete(c) }}
	}}
}
