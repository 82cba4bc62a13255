package migrate

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
)

// maxDrivers is the most names of a whole file that one workload's Role lists.
const maxDrivers = 16

var (
	driverFlag     = regexp.MustCompile(`(?:^| )--?(?:csi-)?driver[-_]?name[= ]([\w.-]+)(?: |$)`)
	driverVariable = regexp.MustCompile(`(?:^|_)DRIVER_?NAME$`)
	// A folder without a dot, such as csi-hostpath, is not named after its driver.
	registrationPath = regexp.MustCompile(`-kubelet-registration-path[= ]\S*/plugins/([\w-]+(?:\.[\w-]+)+)/`)
	driverName       = regexp.MustCompile(`^[\w.-]{1,63}$`)
)

// driverNames are the names that some objects give the driver. They limit the added Role to its journals.
type driverNames struct {
	// stated are certain. likely count only if there is no such name.
	stated, likely []string
}

func driversOfFile(objects []object) (names driverNames) {
	for _, o := range objects {
		switch o.kind() {
		case "CSIDriver":
			names.stated = append(names.stated, o.name())
		case "StorageClass":
			names.likely = append(names.likely, manifest.Text(o.node, "provisioner"))
		case "VolumeSnapshotClass", "VolumeGroupSnapshotClass":
			names.likely = append(names.likely, manifest.Text(o.node, "driver"))
		case "VolumeAttributesClass":
			names.likely = append(names.likely, manifest.Text(o.node, "driverName"))
		default:
			// A node plugin's pod knows the name too.
			ofPod := driversOfPod(o.pod())
			names.likely = distinct(slices.Concat(names.likely, ofPod.stated, ofPod.likely))
		}
	}
	return driverNames{distinct(names.stated), distinct(names.likely)}
}

// distinct keeps valid names only, and no more of them than tell that there are too many.
func distinct(names []string) []string {
	names = slices.DeleteFunc(names, func(name string) bool { return !driverName.MatchString(name) })
	slices.Sort(names)
	names = slices.Compact(names)
	return names[:min(len(names), maxDrivers+1)]
}

func driversOfPod(pod *yaml.Node) (names driverNames) {
	for _, container := range manifest.Items(pod, "spec", "containers") {
		env := map[string]string{}
		for _, variable := range manifest.Items(container, "env") {
			name := manifest.Text(variable, "name")
			env[name] = substitute(manifest.Text(variable, "value"), env)
			if driverVariable.MatchString(name) {
				names.likely = append(names.likely, env[name])
			}
		}
		line := substitute(strings.Join(identify(container).Words, " "), env)
		if match := driverFlag.FindStringSubmatch(line); match != nil {
			names.stated = append(names.stated, match[1])
		}
		if match := registrationPath.FindStringSubmatch(line); match != nil {
			names.likely = append(names.likely, match[1])
		}
	}
	return names
}

// driversOf returns the drivers that a workload may serve. None means that the input does not tell.
func (x *access) driversOf(w *workload) []string {
	own := driversOfPod(w.pod)
	join := func(ofPod, ofFile []string) []string {
		if len(ofFile) > maxDrivers {
			ofFile = nil
		}
		return distinct(slices.Concat(ofPod, ofFile))
	}
	given := strings.FieldsFunc(x.opts.Driver, func(r rune) bool { return r == ',' || r == ' ' })
	// --driver adds to the names and hides none, or a chart's second driver would have no journal.
	names := append(given, join(own.stated, x.drivers.stated)...)
	slices.Sort(names)
	if names = slices.Compact(names); len(names) >= w.countDrivers() {
		return names
	}
	if names = join(append(names, own.likely...), x.drivers.likely); len(names) < w.countDrivers() {
		return nil
	}
	w.notef("took the driver's name to be %s. If that is wrong it has no journal; pass --driver.", strings.Join(names, " or "))
	return names
}

// countDrivers counts the sockets at which one role runs.
func (w *workload) countDrivers() int {
	count, sockets := 1, map[string][]string{}
	for _, s := range w.outriggers {
		for _, name := range s.controllers() {
			if !slices.Contains(sockets[name], s.socket()) {
				sockets[name] = append(sockets[name], s.socket())
			}
			count = max(count, len(sockets[name]))
		}
	}
	return count
}

// unnamed stands for the namespace of a file's objects that name none. They go wherever their workload does.
const unnamed = "(unnamed)"

// granted is what a file grants, with what the migration has added.
type granted struct {
	file  *grants.Index
	added map[grant]bool
}

type grant struct {
	account   grants.Account
	namespace string
	action    grants.Action
}

func readGrants(objects []object) granted {
	index := grants.NewIndex()
	for _, o := range objects {
		namespace := cmp.Or(o.namespace(), unnamed)
		if strings.HasPrefix(o.kind(), "Cluster") {
			namespace = ""
		}
		// What cannot be read counts as not granted.
		switch o.kind() {
		case "Role", "ClusterRole":
			if rules, err := manifest.Decode[[]rbacv1.PolicyRule](manifest.Get(o.node, "rules")); err == nil {
				index.AddRole(grants.Role{Namespace: namespace, Name: o.name()}, rules)
			}
		case "RoleBinding", "ClusterRoleBinding":
			ref, _ := manifest.Decode[rbacv1.RoleRef](manifest.Get(o.node, "roleRef"))
			subjects, _ := manifest.Decode[[]rbacv1.Subject](manifest.Get(o.node, "subjects"))
			for i := range subjects {
				subjects[i].Namespace = cmp.Or(subjects[i].Namespace, unnamed)
			}
			index.AddBinding(namespace, ref, subjects)
		}
	}
	return granted{index, map[grant]bool{}}
}

// add grants a workload a rule for one resource, and returns the verbs that it lacked.
func (g granted) add(w *workload, namespace string, rule rbacv1.PolicyRule) (lacked []string) {
	account := grants.Account{Namespace: w.home, Name: w.serviceAccount()}
	names := rule.ResourceNames
	if len(names) == 0 {
		names = []string{""}
	}
	for _, verb := range rule.Verbs {
		for _, name := range names {
			action := grants.Action{Group: rule.APIGroups[0], Resource: rule.Resources[0], Verb: verb, Name: name}
			if !g.has(account, namespace, action) {
				g.added[grant{account, namespace, action}] = true
				lacked = append(lacked, verb)
			}
		}
	}
	return slices.Compact(lacked)
}

func (g granted) has(account grants.Account, namespace string, action grants.Action) bool {
	onAny := action
	onAny.Name = ""
	if g.added[grant{account, namespace, action}] || g.added[grant{account, namespace, onAny}] {
		return true
	}
	for _, a := range []grants.Account{account, {Namespace: unnamed, Name: account.Name}} {
		if g.file.Allows(a, namespace, action) || namespace == account.Namespace && g.file.Allows(a, unnamed, action) {
			return true
		}
	}
	return false
}
