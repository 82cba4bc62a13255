package migrate

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

// noteStaleNames reports what still names a container that is gone.
func (w *workload) noteStaleNames() {
	annotations := manifest.Get(w.pod, "metadata", "annotations")
	for _, s := range w.replaced {
		for _, key := range manifest.Keys(annotations) {
			if strings.HasSuffix(key, "/"+s.name) || strings.Contains(key, "/"+s.name+".") || manifest.Text(annotations, key) == s.name {
				w.notef("the pod's annotation %s names container %s, which is gone; update it.", key, s.name)
			}
		}
		manifest.Walk(w.pod, func(n *yaml.Node) {
			if manifest.Text(n, "resourceFieldRef", "containerName") == s.name {
				w.notef("a resourceFieldRef names container %s, which is gone; update it.", s.name)
			}
		})
	}
}

// noteLeftOver names the sidecars that were not asked for.
func (w *workload) noteLeftOver() {
	var left []string
	for _, container := range manifest.Items(w.pod, "spec", "containers") {
		name := identify(container).Upstream()
		isSpared := name == role.LivenessProbe && w.keepsProbe || identify(container).KeptFor() != ""
		if name != "" && !isSpared && !slices.Contains(w.choice, name) {
			left = append(left, manifest.Text(container, "name"))
		}
	}
	if len(left) > 0 {
		w.notef("--controllers=all would also fold %s.", strings.Join(left, " and "))
	}
}

// noteDroppedPorts reports the containers that stay, and that name the port of an HTTP server which is gone.
func (w *workload) noteDroppedPorts(m *plan) {
	for _, container := range manifest.Items(w.pod, "spec", "containers") {
		for _, port := range m.droppedPorts {
			if !m.replaces(container) && namesPort(container, port) {
				w.notef("container %s names port %s, which is gone; update it.", manifest.Text(container, "name"), port)
			}
		}
	}
}

func namesPort(container *yaml.Node, port string) (found bool) {
	manifest.Walk(container, func(n *yaml.Node) {
		found = found || manifest.Text(n, "port") == port || strings.Contains(n.Value+"/", ":"+port+"/")
	})
	return found
}
