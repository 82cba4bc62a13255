package migrate

import (
	"slices"

	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const checkHealthFlag = "check-health"

// keptMonitor returns the name of a health monitor that stays for work which Outrigger does not do, or "".
func (w *workload) keptMonitor() string {
	for _, container := range w.containers() {
		if c := identify(container); c.Upstream() == wellknown.RoleHealthMonitor && c.KeptFor() != "" {
			return c.Name
		}
	}
	return ""
}

// wouldSilenceMonitor reports whether an Outrigger would take that monitor's Lease, though nobody has asked it to check health.
func (w *workload) wouldSilenceMonitor(s *sidecar) bool {
	spec, _ := roles.All().Named(wellknown.RoleHealthMonitor)
	_, isSet := s.args.get(checkHealthFlag)
	isAskedFor := isSet || slices.Contains(s.roles, spec.Name)
	return w.keptMonitor() != "" && s.runs(spec) && !isAskedFor
}

func (w *workload) leaveHealthToMonitor(s *sidecar) {
	if w.wouldSilenceMonitor(s) {
		s.args.put(argument{name: checkHealthFlag, value: "false", own: true})
		w.notef("added --%s=false to container %q, because the audit would otherwise take the Lease of %s.",
			checkHealthFlag, s.name, w.keptMonitor())
	}
}
