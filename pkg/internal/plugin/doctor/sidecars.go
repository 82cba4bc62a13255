package doctor

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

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

	of      *workload
	account grants.Account
	// socket names the driver's socket by its volume.
	socket string
	// home is the namespace that the process takes for its own.
	home  string
	image string
	words []string
	// isCombined says that it is upstream's csi-sidecars.
	isCombined bool
	// isKept says that no migration or policy replaces it.
	isKept bool
	// isStandIn says that its image takes the place of one of upstream's.
	isStandIn bool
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

// isPerNode reports whether each process does a role's work for its own node alone.
func (s Sidecar) isPerNode(role string) bool {
	return s.enabled("node-deployment") || s.enabled(role+"-node-deployment")
}

func (s Sidecar) leaseNamespace() string   { return cmp.Or(s.flag("leader-election-namespace"), s.home) }
func (s Sidecar) journalNamespace() string { return cmp.Or(s.flag("journal-namespace"), s.home) }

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
	s.image, s.socket = c.Image, socketOf(c, cmp.Or(s.flag("csi-address"), "/run/csi/socket"))
	container := sidecars.Container{Name: c.Name, Image: c.Image, Words: s.words}
	names := []string{container.Upstream()}
	s.isKept = sidecars.Container{Name: c.Name, Image: c.Image, Words: slices.Concat(c.Command, c.Args)}.KeptFor() != ""
	if container.IsCombined() {
		s.isCombined, names = true, strings.Split(strings.ReplaceAll(s.flag("controllers"), " ", ""), ",")
	}
	if container.IsOutrigger() {
		program := container.StandsInFor()
		s.isStandIn = program != ""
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
