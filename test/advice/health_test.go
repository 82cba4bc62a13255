package advice_test

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func rowsOfHealth() []row {
	const able = testdriver.CapGetHealth
	monitor := []string{"--controllers=provisioner,healthmonitor", "--monitor-interval=100ms"}
	return []row{
		{code: "VolumeUnhealthy", able: able, play: func(b *bed) (string, func()) {
			b.sidecar(monitor...)
			b.filled()
			b.Driver.SetHealth(b.written[0], testdriver.Degraded("ReplicaDown", "a replica is down"))
			return "pvc/data", func() { b.Driver.SetHealth(b.written[0]) }
		}},
		{step: "mendVolume", code: "VolumeUnhealthy", able: able, play: func(b *bed) (string, func()) {
			sidecar := b.sidecar()
			b.filled()
			sidecar.Kill()
			claim := b.NewClaim("data", nil)
			b.Get(claim)
			b.Create(&corev1.Event{
				ObjectMeta: b.Meta("of-upstream"), Source: corev1.EventSource{Component: "csi-pv-monitor-controller-" + b.DriverName},
				InvolvedObject: corev1.ObjectReference{Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
				Type:           corev1.EventTypeWarning, Reason: wellknown.ReasonVolumeAbnormal, Message: "a replica is down",
				LastTimestamp: metav1.Now(),
			})
			return "pvc/data", b.startsSidecar(monitor...)
		}},
	}
}
