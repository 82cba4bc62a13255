package migrate

import (
	"cmp"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// complete applies the options to an Outrigger's container, and counts it among the workload's.
func (w *workload) complete(s *sidecar) error {
	s.readEnv()
	w.added.addTo(s)
	w.leaveHealthToMonitor(s)
	if w.opts.Monitoring && s.hasRole() {
		if err := w.exposeMetrics(s); err != nil {
			return err
		}
	}
	w.outriggers = append(w.outriggers, s)
	manifest.Set(s.node, "args", s.args.node())
	return s.checkOwnFlags()
}

// finish returns the Outrigger that a plan describes.
func (m *plan) finish(name, image string) *sidecar {
	manifest.Set(m.node, "name", manifest.String(name))
	manifest.Set(m.node, "image", manifest.String(image))
	s := &sidecar{role: outriggerSpec(), name: name, node: m.node, args: m.args, home: m.from[0].home, isOutrigger: true}
	for _, from := range m.from {
		s.roles = append(s.roles, from.roles...)
		if from.role.Name == wellknown.RoleHealthMonitor {
			s.args = s.args.without(checkHealthFlag) // it would turn off the role that takes over
		}
	}
	return s
}

// amendEarlier applies the options to those Outriggers of an earlier migration that no sidecar joins.
func (w *workload) amendEarlier(file *manifest.File, field string, plans []*plan) error {
	hasOptions := len(w.added.args) > 0 || w.opts.Monitoring
	if !hasOptions && w.keptMonitor() == "" {
		return nil
	}
	list := manifest.Get(w.pod, "spec", field)
	for _, container := range manifest.Items(list) {
		isJoined := slices.ContainsFunc(plans, func(m *plan) bool { return m.replaces(container) })
		if isJoined || !identify(container).IsOutrigger() {
			continue
		}
		s, err := readOutrigger(w, container)
		if err != nil {
			w.notef("nothing is added to container %s, because %v.", manifest.Text(container, "name"), err)
			continue
		}
		if isChanged := hasOptions || w.wouldSilenceMonitor(s); !isChanged || !s.hasRole() {
			continue
		}
		if err := cmp.Or(w.complete(s), w.amend(file, field, s)); err != nil {
			return w.cannotReplace(file, container, err)
		}
	}
	return nil
}

func (w *workload) amend(file *manifest.File, field string, s *sidecar) error {
	if manifest.Equal(s.source, s.node) {
		return nil
	}
	list, items := manifest.Get(w.pod, "spec", field), []*yaml.Node{s.source}
	w.notePatch(field, list, items, s.node)
	w.notef("changed container %q.", s.name)
	return file.Replace(list, items, s.node)
}
