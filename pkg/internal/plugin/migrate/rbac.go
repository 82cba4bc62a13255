package migrate

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

// access works out the permissions that Outrigger needs and the input does not grant.
type access struct {
	opts    Options
	drivers driverNames
	// homes has the namespace in which the file first names each service account.
	homes   map[string]string
	granted granted
	// taken counts, for the name of each role and binding, the names that were made from it.
	taken    map[ref]int
	added    []object
	warnings []string
}

func newAccess(objects []object, opts Options) *access {
	x := &access{opts: opts, drivers: driversOfFile(objects), homes: map[string]string{}, granted: readGrants(objects), taken: map[ref]int{}}
	for _, o := range objects {
		x.taken[ref{Kind: strings.TrimSuffix(o.kind(), "Binding"), Namespace: o.namespace(), Name: o.name()}] = 1
		if o.kind() == "ServiceAccount" {
			x.homes[o.name()] = cmp.Or(x.homes[o.name()], o.namespace())
		}
		for _, subject := range manifest.Items(o.node, "subjects") {
			name := manifest.Text(subject, "name")
			x.homes[name] = cmp.Or(x.homes[name], manifest.Text(subject, "namespace"))
		}
	}
	return x
}

// namespaceOf finds a workload's namespace: its own, else its service account's, else the given one.
func (x *access) namespaceOf(w *workload) string {
	if w.namespace() != "" || manifest.Get(w.pod, "spec", "containers") == nil {
		return w.namespace()
	}
	if home := x.homes[w.serviceAccount()]; home != "" {
		return home
	}
	w.notef("it names no namespace, so its new RBAC assumes %q; pass -n if it runs in another.", x.opts.Namespace)
	return x.opts.Namespace
}

// wanted returns the rules by namespace, with "" for the whole cluster.
func (x *access) wanted(w *workload) map[string][]rbacv1.PolicyRule {
	rules := map[string][]rbacv1.PolicyRule{}
	// The longer of two rules for one name comes first, so that the shorter is left out.
	var reads []func()
	for _, s := range w.outriggers {
		for _, p := range s.permissions() {
			namespace, applies := s.placeOf(p)
			if !applies {
				continue
			}
			add := func() { rules[namespace] = append(rules[namespace], x.ruleFor(w, s, p)) }
			if p.Object != nil && p.Verbs == "get" {
				reads = append(reads, add)
			} else {
				add()
			}
		}
		if s.value("kubeconfig") != "" {
			w.notef("%s has a kubeconfig, so grant the added roles to that file's user too.", s.name)
		}
	}
	for _, add := range reads {
		add()
	}
	return rules
}

func (x *access) ruleFor(w *workload, s *sidecar, p role.Permission) rbacv1.PolicyRule {
	rule := rbacv1.PolicyRule{APIGroups: []string{p.Group}, Resources: []string{p.Resource}, Verbs: strings.Fields(p.Verbs)}
	if p.Object != nil {
		rule.ResourceNames = x.journals(w, s, p.Object)
	}
	return rule
}

// journals names the ConfigMaps that one role's journal may be. None means any.
func (x *access) journals(w *workload, s *sidecar, name func(driver, node string) string) []string {
	if s.enabled("node-deployment") {
		w.notef("each node has its own journal, so the added Role covers every ConfigMap in namespace %s.", s.journalNamespace())
		return nil
	}
	var names []string
	for _, driver := range x.driversOf(w) {
		names = append(names, name(driver, ""))
	}
	warning := fmt.Sprintf("%s may now read and change EVERY ConfigMap in namespace %s, because the input does not name the driver. "+
		"Pass --driver, with commas between several, to limit it to the journals.", w, s.journalNamespace())
	if len(names) == 0 && !slices.Contains(x.warnings[max(0, len(x.warnings)-1):], warning) {
		x.warnings = append(x.warnings, warning)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// grant adds a role and its binding for each scope in which the workload lacks something.
func (x *access) grant(w *workload) error {
	wanted := x.wanted(w)
	for _, namespace := range slices.Sorted(maps.Keys(wanted)) {
		if missing := x.missingRules(w, namespace, wanted[namespace]); len(missing) > 0 {
			if err := x.addRole(w, namespace, missing); err != nil {
				return err
			}
		}
	}
	return nil
}

// missingRules has one rule for each resource and its names.
func (x *access) missingRules(w *workload, namespace string, wanted []rbacv1.PolicyRule) (missing []policyRule) {
	for _, r := range wanted {
		if r.Verbs = x.granted.add(w, namespace, r); len(r.Verbs) == 0 {
			continue
		}
		sameObjects := func(m policyRule) bool {
			return slices.Equal(m.APIGroups, r.APIGroups) && slices.Equal(m.Resources, r.Resources) &&
				slices.Equal(m.ResourceNames, r.ResourceNames)
		}
		// A journal's create and its other verbs stay apart, so that its name can be added by hand.
		if i := slices.IndexFunc(missing, sameObjects); i >= 0 && r.Resources[0] != "configmaps" {
			missing[i].Verbs = append(missing[i].Verbs, r.Verbs...)
		} else {
			missing = append(missing, policyRule{r.APIGroups, r.Resources, r.ResourceNames, r.Verbs})
		}
	}
	return missing
}

func (x *access) addRole(w *workload, namespace string, rules []policyRule) error {
	role := rbacObject{APIVersion: rbacv1.SchemeGroupVersion.String(), Kind: "Role"}
	role.Metadata = ref{Name: "outrigger-" + w.name(), Namespace: namespace}
	switch namespace {
	case "":
		role.Kind, role.Metadata.Name = "ClusterRole", "outrigger-"+w.home+"-"+w.name()
	case w.home:
		role.Metadata.Namespace = w.namespace()
	}
	role.Metadata.Name = x.takeName(role)
	binding := role
	role.Rules = rules
	binding.Kind += "Binding"
	binding.RoleRef = ref{APIGroup: rbacv1.GroupName, Kind: role.Kind, Name: role.Metadata.Name}
	binding.Subjects = []ref{{Kind: "ServiceAccount", Name: w.serviceAccount(), Namespace: w.home}}
	for _, o := range []rbacObject{role, binding} {
		n := &yaml.Node{}
		if err := n.Encode(o); err != nil {
			return fmt.Errorf("printing %s %s: %w", o.Kind, o.Metadata.Name, err)
		}
		x.added = append(x.added, object{n, w.list})
	}
	var resources []string
	for _, r := range rules {
		resources = append(resources, r.Resources...)
	}
	w.notef("added %s %s and its binding, for %s.", role.Kind, role.Metadata.Name, strings.Join(slices.Compact(resources), ", "))
	return nil
}

// takeName returns a role's name, with a number if another role or binding has it.
func (x *access) takeName(role rbacObject) string {
	base := ref{Kind: role.Kind, Namespace: role.Metadata.Namespace, Name: role.Metadata.Name}
	free := base
	for x.taken[free] > 0 {
		x.taken[base]++
		free.Name = base.Name + "-" + strconv.Itoa(x.taken[base])
	}
	x.taken[free] = 1
	return free.Name
}

// write puts the new objects at the end of their workload's List, or else of the file.
func (x *access) write(file *manifest.File) error {
	byList := map[*yaml.Node][]*yaml.Node{}
	for _, o := range x.added {
		byList[o.list] = append(byList[o.list], o.node)
	}
	for list, nodes := range byList {
		if list != nil {
			if err := file.AppendItems(list, nodes); err != nil {
				return err
			}
		}
	}
	return file.AppendDocs(byList[nil])
}

// These mirror the API's types, which have no YAML tags and print empty fields.
type (
	rbacObject struct {
		APIVersion string       `yaml:"apiVersion"`
		Kind       string       `yaml:"kind"`
		Metadata   ref          `yaml:"metadata"`
		Rules      []policyRule `yaml:"rules,omitempty"`
		RoleRef    ref          `yaml:"roleRef,omitempty"`
		Subjects   []ref        `yaml:"subjects,omitempty"`
	}
	ref struct {
		APIGroup  string `yaml:"apiGroup,omitempty"`
		Kind      string `yaml:"kind,omitempty"`
		Name      string `yaml:"name"`
		Namespace string `yaml:"namespace,omitempty"`
	}
	policyRule struct {
		APIGroups     []string `yaml:"apiGroups,flow"`
		Resources     []string `yaml:"resources,flow"`
		ResourceNames []string `yaml:"resourceNames,flow,omitempty"`
		Verbs         []string `yaml:"verbs,flow"`
	}
)

// Permissions prints the RBAC that a migration would add for a service account in Options.Namespace, whose sidecars elect a leader.
// It leaves out what the manifests in present grant.
func Permissions(account string, present []byte, opts Options) ([]byte, error) {
	r, err := newRequest(opts)
	if err != nil {
		return nil, err
	}
	pod := &yaml.Node{}
	described := map[string]map[string]string{
		"metadata": {"name": account, "namespace": opts.Namespace},
		"spec":     {"serviceAccountName": account},
	}
	if err := pod.Encode(described); err != nil {
		return nil, err
	}
	manifest.Set(pod, "kind", manifest.String("Pod"))
	w := &workload{object: object{node: pod}, pod: pod, home: opts.Namespace, request: r}
	s := &sidecar{role: outriggerSpec(), roles: r.choice, node: &yaml.Node{Kind: yaml.MappingNode}, home: w.home}
	s.args = append(controllersOf(s), argument{name: "leader-election", value: "true"})
	if err := cmp.Or(w.complete(s), r.added.checkPlaced()); err != nil {
		return nil, err
	}
	file, err := manifest.Parse(present)
	if err != nil {
		return nil, err
	}
	access := newAccess(flatten(file.Docs, nil), opts)
	if err := access.grant(w); err != nil {
		return nil, err
	}
	return printObjects(access.added)
}
