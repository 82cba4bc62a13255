package doctor

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

// Sidecar is a container with a role, in all the pods of one workload.
type Sidecar struct {
	Workload  string   `json:"workload"`
	Container string   `json:"container"`
	Sidecar   string   `json:"sidecar"`
	Roles     []string `json:"roles"`
	Replicas  int      `json:"replicas"`

	account grants.Account
	// home is the namespace that the process takes for its own.
	home  string
	words []string
	// isCombined says that it is upstream's csi-sidecars.
	isCombined bool
}

func (s Sidecar) String() string { return "container " + s.Container + " of " + s.Workload }

// flag returns the last value of a flag. One that is given alone is "true".
func (s Sidecar) flag(name string) (value string) {
	for i, word := range s.words {
		given, after, hasValue := strings.Cut(strings.TrimLeft(word, "-"), "=")
		given = strings.ReplaceAll(given, "_", "-")
		switch isFlag := strings.HasPrefix(word, "-"); {
		case !isFlag || cmp.Or(role.RenamedFlags()[given], given) != name:
		case hasValue:
			value = after
		case i+1 < len(s.words) && !strings.HasPrefix(s.words[i+1], "-"):
			value = s.words[i+1]
		default:
			value = "true"
		}
	}
	return value
}

func (s Sidecar) enabled(flag string) bool {
	on, _ := strconv.ParseBool(s.flag(flag))
	return on
}

func (s Sidecar) leaseNamespace() string   { return cmp.Or(s.flag("leader-election-namespace"), s.home) }
func (s Sidecar) journalNamespace() string { return cmp.Or(s.flag("journal-namespace"), s.home) }

// workload is some pods that run one driver's sidecars.
type workload struct {
	name, namespace string
	selector        labels.Selector
	// pods are those that exist, or else copies of the template.
	pods []corev1.Pod
}

// AddWorkload adds a Deployment or the like, if it has a sidecar. Call it after the pods were read.
func (in *Installation) AddWorkload(
	kind string, meta metav1.ObjectMeta, of *metav1.LabelSelector, pod corev1.PodTemplateSpec, wanted int32,
) {
	selector, err := metav1.LabelSelectorAsSelector(of)
	if err != nil || !HasSidecar(&pod.Spec) {
		return
	}
	w := workload{name: kind + "/" + meta.Name + " in " + meta.Namespace, namespace: meta.Namespace, selector: selector}
	w.pods = slices.DeleteFunc(slices.Clone(in.Pods), func(p corev1.Pod) bool { return !w.owns(p) })
	if len(w.pods) == 0 {
		const enough = 1000
		w.pods = slices.Repeat([]corev1.Pod{{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}}, int(min(wanted, enough)))
	}
	in.workloads = append(in.workloads, w)
}

func (w workload) owns(pod corev1.Pod) bool {
	return pod.Namespace == w.namespace && w.selector.Matches(labels.Set(pod.Labels))
}

// allWorkloads has one more for each pod that belongs to none.
func (in *Installation) allWorkloads() []workload {
	all := slices.Clone(in.workloads)
	for _, pod := range in.Pods {
		if !slices.ContainsFunc(in.workloads, func(w workload) bool { return w.owns(pod) }) {
			all = append(all, workload{name: "Pod/" + pod.Name + " in " + pod.Namespace, namespace: pod.Namespace, pods: []corev1.Pod{pod}})
		}
	}
	return all
}

// HasSidecar reports whether a pod has a container with a role.
func HasSidecar(pod *corev1.PodSpec) bool {
	return slices.ContainsFunc(slices.Concat(pod.InitContainers, pod.Containers), func(c corev1.Container) bool {
		return len(readSidecar(c, "").Roles) > 0
	})
}

// readSidecar gives any other container no role.
func readSidecar(c corev1.Container, namespace string) Sidecar {
	s := Sidecar{Container: c.Name, Sidecar: diagnose.Upstream, Replicas: 1, home: namespace, words: slices.Concat(c.Command, c.Args)}
	for _, variable := range slices.Backward(c.Env) {
		value := variable.Value
		if from := variable.ValueFrom; from != nil && from.FieldRef != nil && from.FieldRef.FieldPath == "metadata.namespace" {
			value = namespace
		}
		if variable.Name == "POD_NAMESPACE" {
			s.home = cmp.Or(value, namespace)
		}
		for i := range s.words {
			s.words[i] = strings.ReplaceAll(s.words[i], "$("+variable.Name+")", value)
		}
	}
	container := sidecars.Container{Name: c.Name, Image: c.Image, Words: s.words}
	names := []string{container.Upstream()}
	if container.IsCombined() {
		s.isCombined, names = true, strings.Split(strings.ReplaceAll(s.flag("controllers"), " ", ""), ",")
	}
	if container.IsOutrigger() {
		program := container.StandsInFor()
		if len(c.Command) > 0 {
			program = sidecars.Named(path.Base(c.Command[0]))
		}
		s.Sidecar, names = diagnose.Outrigger, strings.Split(cmp.Or(s.flag("controllers"), program), ",")
	}
	s.Roles = roles.All().Names(func(spec role.Spec) bool {
		byDefault := s.Sidecar == diagnose.Outrigger && names[0] == "" && spec.Default
		byAll := slices.Contains(names, "all") && role.IsInAll(spec)
		fitsNode := !s.enabled("node-deployment") || spec.OnNode == role.AlsoOnNode
		byFlag := s.Sidecar == diagnose.Outrigger && spec.TurnedOnBy != "" && strings.Trim(s.flag(spec.TurnedOnBy), "0hms") != ""
		return slices.Contains(names, spec.Name) || byFlag || (byDefault || byAll) && fitsNode
	})
	return s
}

func (w workload) sidecars() (found []Sidecar) {
	for _, pod := range w.pods {
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			s := readSidecar(c, w.namespace)
			s.Workload, s.account = w.name, grants.Account{Namespace: w.namespace, Name: cmp.Or(pod.Spec.ServiceAccountName, "default")}
			isSame := func(other Sidecar) bool {
				return other.Container == s.Container && other.Sidecar == s.Sidecar && slices.Equal(other.words, s.words)
			}
			if i := slices.IndexFunc(found, isSame); i >= 0 {
				found[i].Replicas++
			} else if len(s.Roles) > 0 {
				found = append(found, s)
			}
		}
	}
	return found
}

// sidecarsByDriver has every known driver. A workload whose driver cannot be told gets an entry of its own.
func (in *Installation) sidecarsByDriver(known []string, index *grants.Index) map[string][]Sidecar {
	byDriver := map[string][]Sidecar{}
	for _, name := range known {
		byDriver[name] = []Sidecar{}
	}
	for _, w := range in.allWorkloads() {
		if found := w.sidecars(); len(found) > 0 {
			name := cmp.Or(in.driverOf(w, known, index), fmt.Sprintf("(the driver of %s)", w.name))
			byDriver[name] = append(byDriver[name], found...)
		}
	}
	return byDriver
}

// driverOf goes by the best evidence that fits exactly one driver.
func (in *Installation) driverOf(w workload, known []string, index *grants.Index) string {
	mentioned := w.mentions()
	for _, fits := range []func(driver string) bool{
		func(driver string) bool { return in.hasLease(driver, w.holds) },
		func(driver string) bool { return slices.Contains(mentioned, driver) },
		func(driver string) bool { return w.mayWriteJournal(index, driver) },
		func(driver string) bool {
			return in.hasLease(driver, func(l diagnose.Leader) bool { return l.Namespace == w.namespace })
		},
		func(string) bool { return true },
	} {
		if fitting := slices.DeleteFunc(slices.Clone(known), func(driver string) bool { return !fits(driver) }); len(fitting) == 1 {
			return fitting[0]
		}
	}
	return ""
}

func (in *Installation) hasLease(driver string, matches func(diagnose.Leader) bool) bool {
	return slices.ContainsFunc(roles.All(), func(spec role.Spec) bool { return slices.ContainsFunc(in.Leaders(spec.Name, driver), matches) })
}

func (w workload) holds(l diagnose.Leader) bool {
	return l.Namespace == w.namespace && slices.ContainsFunc(w.pods, func(pod corev1.Pod) bool {
		return pod.Name != "" && (l.Holder == pod.Name || strings.HasPrefix(l.Holder, pod.Name+"-outrigger-"))
	})
}

var namePattern = regexp.MustCompile(`[\w.-]+`)

// mentions returns the words in a pod that could be a driver's name.
func (w workload) mentions() []string {
	pod := w.pods[0]
	var texts []string
	for _, c := range pod.Spec.Containers {
		texts = slices.Concat(texts, c.Command, c.Args)
		for _, variable := range c.Env {
			texts = append(texts, variable.Value)
		}
	}
	for _, volume := range pod.Spec.Volumes {
		texts = append(texts, ptr.Deref(volume.HostPath, corev1.HostPathVolumeSource{}).Path)
	}
	return namePattern.FindAllString(strings.Join(texts, " "), -1)
}
