package migrate

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
)

// plan is one Outrigger container in the making.
type plan struct {
	from  []*sidecar
	node  *yaml.Node
	args  arguments
	notes []string
	// droppedPorts are those of the HTTP servers that are gone.
	droppedPorts []string
}

func (m *plan) notef(format string, args ...any) {
	m.notes = append(m.notes, fmt.Sprintf(format, args...))
}

// replaces reports whether a container of the file is one of the plan's sidecars.
func (m *plan) replaces(container *yaml.Node) bool {
	return slices.ContainsFunc(m.from, func(s *sidecar) bool { return s.source == container })
}

func single(s *sidecar) *plan {
	return &plan{from: []*sidecar{s}, node: s.node, args: append(controllersOf(s), s.args...), notes: s.notes}
}

func controllersOf(from ...*sidecar) arguments {
	var names []string
	for _, s := range from {
		names = append(names, s.controllers()...)
	}
	return arguments{{name: "controllers", value: cmp.Or(strings.Join(names, ","), "none")}}
}

// merge joins sidecars of different roles. Its error says why one of them would lose a setting.
func merge(from []*sidecar) (*plan, error) {
	m := &plan{from: from, node: manifest.Copy(from[0].node), args: controllersOf(from...)}
	// lines has each one's arguments as they read in the merged environment.
	lines := map[*sidecar]arguments{from[0]: from[0].args}
	for _, s := range from {
		m.notes = append(m.notes, s.notes...)
	}
	for i, s := range from[1:] {
		err := checkAgreement(from[:i+1], s)
		if err == nil {
			lines[s], err = m.mergeEnv(s)
		}
		if err = cmp.Or(err, m.mergeMounts(s)); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(m.mergeArgs(lines), m.mergeResources()); err != nil {
		return nil, err
	}
	m.mergeHTTP(lines)
	for _, s := range from[1:] {
		if err := m.mergeRest(s); err != nil {
			return nil, err
		}
	}
	return m, nil
}

// mergeEnv returns a sidecar's arguments, with the variables that it loses written into them.
func (m *plan) mergeEnv(a *sidecar) (arguments, error) {
	env := manifest.Items(m.node, "env")
	lost := map[string]string{}
	for _, v := range manifest.Items(a.node, "env") {
		name := manifest.Text(v, "name")
		i := slices.IndexFunc(env, func(n *yaml.Node) bool { return manifest.Text(n, "name") == name })
		mine, known := m.valueOf(name)
		theirs, alsoKnown := a.env[name]
		switch {
		case i < 0 && substitute(manifest.Text(v, "value"), lost) != manifest.Text(v, "value"):
			env = append(env, manifest.Copy(v))
			manifest.Set(env[len(env)-1], "value", manifest.String(substitute(manifest.Text(v, "value"), lost)))
		case i < 0:
			env = append(env, v)
		case known && alsoKnown && mine == theirs, !known && manifest.Equal(env[i], v):
		case alsoKnown && slices.ContainsFunc(a.args, func(arg argument) bool { return strings.Contains(arg.value, "$("+name+")") }):
			lost[name] = theirs
		default:
			return nil, fmt.Errorf("they give the variable %s different values", name)
		}
	}
	manifest.Set(m.node, "env", manifest.List(env...))
	args := slices.Clone(a.args)
	for i := range args {
		args[i].value = substitute(args[i].value, lost)
	}
	return args, nil
}

// valueOf returns a variable of the merged container, which has it from the first sidecar that sets it.
func (m *plan) valueOf(variable string) (value string, known bool) {
	for _, s := range m.from {
		if slices.ContainsFunc(manifest.Items(s.node, "env"), func(v *yaml.Node) bool { return manifest.Text(v, "name") == variable }) {
			value, known = s.env[variable]
			return value, known
		}
	}
	return "", false
}

func (m *plan) mergeMounts(a *sidecar) error {
	mounts := manifest.Items(m.node, "volumeMounts")
	for _, mount := range manifest.Items(a.node, "volumeMounts") {
		i := slices.IndexFunc(mounts, func(n *yaml.Node) bool { return mountPath(n) == mountPath(mount) })
		if i < 0 {
			mounts = append(mounts, mount)
			continue
		}
		for _, key := range []string{"name", "subPath", "subPathExpr"} {
			if manifest.Text(mounts[i], key) != manifest.Text(mount, key) {
				return fmt.Errorf("they mount different things at %s", mountPath(mount))
			}
		}
		if manifest.Text(mount, "readOnly") != "true" {
			manifest.Set(mounts[i], "readOnly", manifest.Get(mount, "readOnly"))
		}
	}
	manifest.Set(m.node, "volumeMounts", manifest.List(mounts...))
	return nil
}

// mergeRest takes the fields that need no arithmetic, if they agree.
func (m *plan) mergeRest(a *sidecar) error {
	for _, key := range append(manifest.Keys(m.node), manifest.Keys(a.node)...) {
		mine, theirs := manifest.Get(m.node, key), manifest.Get(a.node, key)
		switch {
		case listed("name image args env volumeMounts resources ports "+probes, key), manifest.Equal(mine, theirs):
		case isEmpty(mine) && isEmpty(theirs):
		case mine == nil && !listed("securityContext envFrom", key):
			manifest.Set(m.node, key, theirs)
		case listed("imagePullPolicy terminationMessagePath terminationMessagePolicy", key):
		case theirs != nil || listed("securityContext envFrom", key):
			return fmt.Errorf("they differ in %s", key)
		}
	}
	return nil
}

func isEmpty(n *yaml.Node) bool { return n == nil || len(n.Content) == 0 && n.Value == "" }

func (m *plan) origin() string {
	var names []string
	for _, s := range m.from {
		names = append(names, s.name)
	}
	return strings.Join(names, " and ")
}

func (m *plan) name(taken []string) string {
	if m.from[0].isOutrigger {
		return m.from[0].name
	}
	base := "outrigger"
	if len(m.from) == 1 && len(m.from[0].roles) == 1 {
		base += "-" + m.from[0].roles[0]
	}
	name := base
	for i := 2; slices.Contains(taken, name); i++ {
		name = base + "-" + strconv.Itoa(i)
	}
	return name
}

// mergeResources adds up requests and limits. What had no limit in one sidecar has none in the sum.
func (m *plan) mergeResources() error {
	if !slices.ContainsFunc(m.from, func(s *sidecar) bool { return len(manifest.Keys(manifest.Get(s.node, "resources"))) > 0 }) {
		return nil
	}
	resources := &yaml.Node{Kind: yaml.MappingNode}
	if old := manifest.Get(m.node, "resources"); len(manifest.Keys(old)) > 0 {
		resources = old
	}
	for _, section := range []string{"requests", "limits"} {
		sums, err := m.sumSection(section)
		if err != nil {
			return err
		}
		manifest.Set(resources, section, sums)
	}
	manifest.Set(m.node, "resources", resources)
	return nil
}

// sumSection returns nil if the section is to be left out.
func (m *plan) sumSection(section string) (*yaml.Node, error) {
	sums := &yaml.Node{Kind: yaml.MappingNode}
	for _, name := range m.resourceNames(section) {
		if section == "limits" && !m.allLimit(name) {
			m.notef("dropped the %s limit, since not every sidecar had one.", name)
			continue
		}
		var sum resource.Quantity
		for _, s := range m.from {
			// Kubernetes takes the limit for a request that is left out.
			text := cmp.Or(manifest.Text(s.node, "resources", section, name), manifest.Text(s.node, "resources", "limits", name), "0")
			amount, err := resource.ParseQuantity(text)
			if err != nil {
				return nil, fmt.Errorf("the %s amount %q cannot be added up", name, text)
			}
			sum.Add(amount)
		}
		manifest.Set(sums, name, manifest.String(sum.String()))
	}
	if len(sums.Content) == 0 {
		return nil, nil
	}
	return sums, nil
}

func (m *plan) allLimit(name string) bool {
	return !slices.ContainsFunc(m.from, func(s *sidecar) bool { return manifest.Text(s.node, "resources", "limits", name) == "" })
}

// resourceNames lists what a section of the sum must name: for requests, also what only a lost limit implied.
func (m *plan) resourceNames(section string) []string {
	var names []string
	for _, s := range m.from {
		names = append(names, manifest.Keys(manifest.Get(s.node, "resources", section))...)
		names = append(names, slices.DeleteFunc(manifest.Keys(manifest.Get(s.node, "resources", "limits")), m.allLimit)...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}
