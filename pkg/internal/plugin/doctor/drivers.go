package doctor

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

// sidecarsByDriver has every known driver. Sidecars whose driver cannot be told get an entry of their own.
func (in *Installation) sidecarsByDriver(known []string, index *grants.Index) map[string][]Sidecar {
	byDriver := map[string][]Sidecar{}
	for _, name := range known {
		byDriver[name] = []Sidecar{}
	}
	for _, w := range in.allWorkloads() {
		found := in.sidecarsOf(w)
		if len(found) == 0 {
			continue
		}
		ofPod, hasSeveral := in.driverOf(found[0], known, index), w.servesSeveralDrivers()
		for _, s := range found {
			name := cmp.Or(ofPod, fmt.Sprintf("(the driver of %s)", w))
			if hasSeveral {
				name = cmp.Or(w.driverAt(s.socket, known), fmt.Sprintf("(the driver at %s of %s)", s.socket, w))
			}
			byDriver[name] = append(byDriver[name], s)
		}
	}
	return byDriver
}

// servesSeveralDrivers reports whether the pod's sidecars have different sockets.
func (w *workload) servesSeveralDrivers() bool {
	all := w.sidecarsIn(&w.template.Spec)
	return slices.ContainsFunc(all, func(s Sidecar) bool { return s.socket != all[0].socket })
}

// driverAt goes by the containers that name a socket. What the pod as a whole shows could be about its other driver.
func (w *workload) driverAt(socket string, known []string) string {
	var mentioned []string
	for _, c := range w.template.Spec.Containers {
		namesSocket := func(text string) bool { return socketOf(c, text[strings.LastIndex(text, "=")+1:]) == socket }
		if slices.ContainsFunc(textsOf(c), namesSocket) {
			mentioned = append(mentioned, namesIn(textsOf(c))...)
		}
	}
	return onlyOne(known, func(driver string) bool { return slices.Contains(mentioned, driver) })
}

// socketOf names a socket by its volume, since two containers may mount that at different paths.
func socketOf(c corev1.Container, address string) string {
	address = path.Clean("/" + strings.TrimPrefix(address, "unix:"))
	socket, longest := address, 0
	for _, mount := range c.VolumeMounts {
		dir := strings.TrimSuffix(path.Clean(mount.MountPath), "/") + "/"
		if rest, inside := strings.CutPrefix(address+"/", dir); inside && len(dir) > longest {
			socket, longest = path.Join(mount.Name, mount.SubPath, mount.SubPathExpr, rest), len(dir)
		}
	}
	return socket
}

func onlyOne(known []string, fits func(driver string) bool) string {
	if fitting := slices.DeleteFunc(slices.Clone(known), func(driver string) bool { return !fits(driver) }); len(fitting) == 1 {
		return fitting[0]
	}
	return ""
}

// driverOf goes by the best evidence about a sidecar's pod that fits exactly one driver. It would rather not tell than guess,
// because the advice for a controller that is taken for another driver's is to remove it.
func (in *Installation) driverOf(s Sidecar, known []string, index *grants.Index) string {
	w := s.of
	mentioned, byNodePlugin := mentions(&w.template.Spec), in.mentionsByNodePlugins(w)
	byPod := cmp.Or(
		onlyOne(known, func(driver string) bool { return in.hasLease(driver, w.holds) }),
		onlyOne(known, func(driver string) bool { return slices.Contains(mentioned, driver) }),
	)
	// Two drivers can share an account, a release or an image, so these signs count only if they agree.
	bySurroundings := []string{
		onlyOne(known, func(driver string) bool { return s.mayWriteJournal(index, driver) }),
		onlyOne(known, func(driver string) bool { return in.isInRelease(driver, helmRelease(w.meta)) }),
		onlyOne(known, func(driver string) bool { return slices.Contains(byNodePlugin, driver) }),
	}
	return cmp.Or(byPod, onlyOne(known, func(driver string) bool { return len(known) == 1 || slices.Contains(bySurroundings, driver) }))
}

func (in *Installation) hasLease(driver string, matches func(diagnose.Leader) bool) bool {
	return slices.ContainsFunc(roles.All(), func(spec role.Spec) bool { return slices.ContainsFunc(in.Leaders(spec.Name, driver), matches) })
}

func (w *workload) holds(l diagnose.Leader) bool {
	return l.Namespace == w.meta.Namespace && slices.ContainsFunc(slices.Concat(w.pods, w.former), func(pod corev1.Pod) bool {
		return l.Holder == pod.Name || strings.HasPrefix(l.Holder, pod.Name+"-outrigger-")
	})
}

// helmRelease returns the namespace and the name of the release that has an object, or "".
func helmRelease(meta metav1.ObjectMeta) string {
	return path.Join(meta.Annotations["meta.helm.sh/release-namespace"], meta.Annotations["meta.helm.sh/release-name"])
}

func (in *Installation) isInRelease(driver, release string) bool {
	return release != "" && slices.ContainsFunc(in.CSIDrivers, func(d storagev1.CSIDriver) bool {
		return d.Name == driver && helmRelease(d.ObjectMeta) == release
	})
}

// mentionsByNodePlugins has the words of the node plugins that run the same driver's image as a workload.
func (in *Installation) mentionsByNodePlugins(w *workload) (mentioned []string) {
	for _, pod := range in.nodePlugins {
		isShared := func(c sidecars.Container) bool {
			isDriver := c.Upstream() == "" && !c.IsOutrigger() && !c.IsRegistrar()
			return isDriver && slices.ContainsFunc(pod.Containers, func(other corev1.Container) bool { return other.Image == c.Image })
		}
		if slices.ContainsFunc(sidecars.Of(&w.template.Spec), isShared) {
			mentioned = append(mentioned, mentions(&pod)...)
		}
	}
	return mentioned
}

// mentions returns the words in a pod that could be a driver's name.
func mentions(pod *corev1.PodSpec) []string {
	var texts []string
	for _, c := range pod.Containers {
		texts = append(texts, textsOf(c)...)
	}
	for _, volume := range pod.Volumes {
		if volume.HostPath != nil {
			texts = append(texts, volume.HostPath.Path)
		}
	}
	return namesIn(texts)
}

func textsOf(c corev1.Container) []string {
	texts := slices.Concat(c.Command, c.Args)
	for _, variable := range c.Env {
		texts = append(texts, variable.Value)
	}
	return texts
}

var namePattern = regexp.MustCompile(`[\w.-]+`)

func namesIn(texts []string) []string { return namePattern.FindAllString(strings.Join(texts, " "), -1) }
