package diagnose

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// health tells what a health monitor, Outrigger's or upstream's, last said of a claim's volume.
func (w *walk) health(c *corev1.PersistentVolumeClaim) {
	e := w.latest(c, wellknown.ReasonVolumeAbnormal, wellknown.ReasonVolumeNormal)
	isWarned := e != nil && e.Reason == wellknown.ReasonVolumeAbnormal
	var said []string
	if status := c.Status.HealthStatus; status != nil && !when(e).After(status.LastTransitionTime.Time) {
		for _, condition := range status.HealthConditions {
			said = append(said, strings.TrimSuffix(fmt.Sprintf("%s, %s: %s", condition.Status, condition.Reason, condition.Message), ": "))
		}
	}
	const prefix = "The driver reports that the claim's volume is not healthy: "
	switch {
	case c.Status.Phase != corev1.ClaimBound:
	case isWarned && fromOutrigger(e):
		w.find(Stuck, "VolumeUnhealthy", sentence(e.Message), advice{})
	case len(said) > 0:
		w.find(Stuck, "VolumeUnhealthy", sentence(prefix+strings.Join(said, "; ")), mendVolume.with())
	case isWarned:
		w.find(Stuck, "VolumeUnhealthy", sentence(prefix+e.Message), mendVolume.with())
	}
}

func (v *view) checkHealth(r *Rollback, driver string) {
	var marked []string
	for i := range v.Volumes {
		if pv := &v.Volumes[i]; volumeDriver(pv) == driver && report.StatusLine(pv, wellknown.RoleHealthMonitor) != "" {
			marked = append(marked, pv.Name)
		}
	}
	r.note("Unhealthy volumes, whose PV's message and claim's health status would stay after a recovery", marked)
}
