package migrate

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

func (w *workload) containers() []*yaml.Node {
	return append(manifest.Items(w.pod, "spec", "initContainers"), manifest.Items(w.pod, "spec", "containers")...)
}

// isNodePlugin reports whether the workload may serve mounts, which a restart can break.
func (w *workload) isNodePlugin() bool {
	isRegistrar := func(c *yaml.Node) bool {
		return strings.Contains(strings.Join(identify(c).Words, " "), "-kubelet-registration-path")
	}
	return w.kind() == "DaemonSet" || slices.ContainsFunc(w.containers(), isRegistrar)
}

// spareNodePlugin keeps a node plugin's liveness probe, unless the pod restarts anyway for a controller role.
func (w *workload) spareNodePlugin() {
	if w.opts.NodePlugins || !w.isNodePlugin() {
		return
	}
	hasProbe := false
	for _, container := range w.containers() {
		switch c := identify(container); {
		case c.Upstream() == role.LivenessProbe:
			hasProbe = true
		case c.IsCombined(), slices.Contains(w.choice, c.Upstream()) && c.KeptFor() == "":
			return
		}
	}
	w.keepsProbe = hasProbe
	if hasProbe && slices.Contains(w.choice, role.LivenessProbe) {
		w.notef("kept its livenessprobe, since restarting a node plugin can break the mounts on its node. --node-plugins replaces it.")
	}
}

func (w *workload) noteRestart() {
	if w.isNodePlugin() {
		w.notef("this node plugin restarts on every node that runs it. If mounts do not outlive that, as with FUSE, drain each node first.")
	}
}
