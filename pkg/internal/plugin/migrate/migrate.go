// Package migrate rewrites a driver's manifests to run Outrigger in place of
// upstream's sidecars.
package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Result is the rewritten file, and what its owner should know about it.
type Result struct {
	Output []byte
	Notes  []string
	// Warnings are the notes that must not be missed.
	Warnings []string
}

// maxSidecars bounds the work on one pod, where each sidecar is compared with the others.
const maxSidecars = 100

// object is one Kubernetes object of the file, with the List's items that hold it, if any.
type object struct {
	node, list *yaml.Node
}

func (o object) kind() string      { return manifest.Text(o.node, "kind") }
func (o object) name() string      { return manifest.Text(o.node, "metadata", "name") }
func (o object) namespace() string { return manifest.Text(o.node, "metadata", "namespace") }

func (o object) pod() *yaml.Node { return cmp.Or(manifest.Get(o.node, "spec", "template"), o.node) }

// workload is an object with a pod, and the changes made to that pod.
type workload struct {
	object
	pod *yaml.Node
	// home is the namespace that the pod will run in.
	home string
	*request
	// keepsProbe says that it is a node plugin whose liveness probe is not worth a restart.
	keepsProbe bool
	// replaced are the sidecars that are gone, and outriggers the containers that the options have been applied to.
	replaced, outriggers []*sidecar
	patch                []operation
	notes                []string
}

func (w *workload) String() string { return w.kind() + "/" + w.name() }

func (w *workload) notef(format string, args ...any) {
	if note := w.String() + ": " + fmt.Sprintf(format, args...); !slices.Contains(w.notes, note) {
		w.notes = append(w.notes, note)
	}
}

func (w *workload) serviceAccount() string {
	return cmp.Or(manifest.Text(w.pod, "spec", "serviceAccountName"), manifest.Text(w.pod, "spec", "serviceAccount"), "default")
}

// Rewrite migrates every workload of a file, or fails and says what stands in the way.
func Rewrite(input []byte, opts Options) (Result, error) {
	file, err := manifest.Parse(input)
	if err != nil {
		return Result{}, err
	}
	objects := flatten(file.Docs, nil)
	if len(objects) == 0 {
		return Result{}, errors.New("the input holds no Kubernetes object")
	}
	if opts, err = opts.withFunctionConfig(file.Docs); err != nil {
		return Result{}, err
	}
	request, err := newRequest(opts)
	if err != nil {
		return Result{}, err
	}
	access := newAccess(objects, opts)
	changed, notes, err := rewriteWorkloads(file, objects, request, access)
	if err != nil {
		return Result{}, err
	}
	result := Result{Notes: notes, Warnings: access.warnings}
	switch isSame := len(changed) == 0 && len(access.added) == 0; {
	case isSame && opts.AsPatch:
		return Result{}, errors.New("there is nothing to patch: " + request.noSidecar())
	case isSame:
		result.Output, result.Notes = input, append([]string{"Nothing changed: " + request.noSidecar() + "."}, notes...)
	case opts.AsPatch && len(result.Warnings) > 0:
		return Result{}, errors.New("the input does not name the driver, so the patch would grant access to every ConfigMap; pass --driver")
	case opts.AsPatch:
		result.Output, err = printComponent(changed, access.added)
	default:
		if err = access.write(file); err == nil {
			result.Output, err = file.Bytes()
		}
	}
	return result, err
}

func rewriteWorkloads(file *manifest.File, objects []object, r *request, access *access) (changed []*workload, notes []string, _ error) {
	var errs []error
	for _, o := range objects {
		w := &workload{object: o, pod: o.pod(), request: r}
		w.home = access.namespaceOf(w)
		assumptions := len(w.notes)
		w.spareNodePlugin()
		if err := w.replaceSidecars(file); err != nil {
			errs = append(errs, err)
			continue
		}
		if len(w.patch) > 0 {
			w.noteRestart()
			changed = append(changed, w)
		}
		if len(w.outriggers) > 0 {
			errs, assumptions = append(errs, access.grant(w), access.monitor(w)), 0
		}
		w.noteLeftOver()
		notes = append(notes, w.notes[assumptions:]...)
	}
	return changed, notes, cmp.Or(errors.Join(errs...), r.added.checkPlaced())
}

func flatten(nodes []*yaml.Node, list *yaml.Node) []object {
	var objects []object
	for _, n := range nodes {
		switch o := (object{n, list}); {
		case n.Kind == yaml.SequenceNode:
			objects = append(objects, flatten(n.Content, n)...)
		case o.kind() == "List" || o.kind() == kindResourceList:
			objects = append(objects, flatten(manifest.Items(n, "items"), manifest.Get(n, "items"))...)
		case strings.HasSuffix(o.kind(), "List") && manifest.Get(n, "items") != nil:
			// A list of one kind cannot take the RBAC.
			objects = append(objects, flatten(manifest.Items(n, "items"), nil)...)
		case o.kind() != "":
			objects = append(objects, o)
		}
	}
	return objects
}

func (w *workload) replaceSidecars(file *manifest.File) error {
	var names []string
	for _, c := range w.containers() {
		names = append(names, manifest.Text(c, "name"))
	}
	for _, field := range []string{"initContainers", "containers"} {
		list := manifest.Get(w.pod, "spec", field)
		found, err := w.readSidecars(file, list)
		if err != nil {
			return err
		}
		combined, err := w.readAllCombined(file, list)
		if err != nil {
			return err
		}
		plans := w.group(list, found)
		for _, s := range combined {
			plans, found = append(plans, single(s)), append(found, s)
		}
		if err := w.amendEarlier(file, field, plans); err != nil {
			return err
		}
		for _, plan := range plans {
			name := plan.name(names)
			names = append(names, name)
			if err := w.replace(file, field, plan, name); err != nil {
				return err
			}
		}
		w.replaced = append(w.replaced, found...)
	}
	w.noteStaleNames()
	return nil
}

func (w *workload) cannotReplace(file *manifest.File, container *yaml.Node, cause error) error {
	return fmt.Errorf("line %d: %s: cannot replace container %q: %w", file.Line(container), w, manifest.Text(container, "name"), cause)
}

// readSidecars returns upstream's containers in a list, in the order of their roles.
func (w *workload) readSidecars(file *manifest.File, list *yaml.Node) (found []*sidecar, _ error) {
	byRole := map[string][]*yaml.Node{}
	for _, container := range manifest.Items(list) {
		name := identify(container).Upstream()
		byRole[name] = append(byRole[name], container)
	}
	for _, spec := range foldable() {
		if len(byRole[spec.Name]) == 0 || !slices.Contains(w.choice, spec.Name) || !w.mayFold(spec) {
			continue
		}
		for _, container := range byRole[spec.Name] {
			if c := identify(container); c.KeptFor() != "" {
				w.notef("kept %s, because Outrigger does not do what its --%s does. Remove that flag to fold it too.", c.Name, c.KeptFor())
				continue
			}
			if len(found) == maxSidecars {
				return nil, w.cannotReplace(file, container, fmt.Errorf("the pod has over %d sidecars; split it", maxSidecars))
			}
			s, err := readSidecar(w, container, spec)
			if err != nil {
				return nil, w.cannotReplace(file, container, err)
			}
			found = append(found, s)
		}
	}
	return found, nil
}

func (w *workload) replace(file *manifest.File, field string, plan *plan, name string) error {
	list := manifest.Get(w.pod, "spec", field)
	items := slices.DeleteFunc(manifest.Items(list), func(n *yaml.Node) bool { return !plan.replaces(n) })
	w.notef("replaced %s with container %q.", plan.origin(), name)
	result := plan.finish(name, w.opts.Image)
	if err := w.complete(result); err != nil {
		return w.cannotReplace(file, items[0], err)
	}
	w.notePatch(field, list, items, result.node)
	if err := file.Replace(list, items, result.node); err != nil {
		return w.cannotReplace(file, items[0], err)
	}
	for _, note := range plan.notes {
		w.notef("%s", note)
	}
	w.noteDroppedPorts(plan)
	return nil
}

// group merges each sidecar with the first others whose values it can share. The rest stay apart.
func (w *workload) group(list *yaml.Node, found []*sidecar) (plans []*plan) {
	if joinsEarlier := len(w.opts.Controllers) > 0; joinsEarlier && len(found) > 0 {
		plans = w.earlierPlans(list)
	}
	for _, s := range found {
		if merged := w.mergeIntoAny(plans, s); !merged {
			plans = append(plans, single(s))
		}
	}
	untouched := func(m *plan) bool { return len(m.from) == 1 && m.from[0].isOutrigger }
	return slices.DeleteFunc(plans, untouched)
}

func (w *workload) mergeIntoAny(plans []*plan, s *sidecar) bool {
	var reasons []string
	for i, other := range plans {
		if slices.ContainsFunc(other.from, func(o *sidecar) bool { return slices.Contains(o.roles, s.role.Name) }) {
			continue
		}
		merged, err := merge(append(slices.Clone(other.from), s))
		if err == nil {
			plans[i] = merged
			return true
		}
		reasons = append(reasons, fmt.Sprintf("%s and %s stay two containers, because %v.", other.origin(), s.name, err))
	}
	for _, reason := range reasons {
		w.notef("%s", reason)
	}
	return false
}

// earlierPlans returns a plan for each Outrigger in a list of containers.
func (w *workload) earlierPlans(list *yaml.Node) (plans []*plan) {
	for _, container := range manifest.Items(list) {
		if !identify(container).IsOutrigger() {
			continue
		}
		s, err := readOutrigger(w, container)
		if err == nil {
			err = s.prepareForJoin()
		}
		if err != nil {
			w.notef("nothing is folded into container %s, because %v.", manifest.Text(container, "name"), err)
		} else {
			plans = append(plans, single(s))
		}
	}
	return plans
}

// mayFold reports whether a chosen sidecar can go without harm to the pod's other containers.
func (w *workload) mayFold(spec role.Spec) bool {
	if spec.Name == role.LivenessProbe {
		return !w.keepsProbe
	}
	for _, container := range manifest.Items(w.pod, "spec", "containers") {
		if spec.Name == wellknown.RoleResizer && strings.Contains(manifest.Text(container, "image"), "volume-modifier-for-k8s") {
			w.notef("kept csi-resizer, because container %s works only while that sidecar's Lease is held under the pod's host name. "+
				"Remove it, and use VolumeAttributesClasses, to fold the resizer too.", manifest.Text(container, "name"))
			return false
		}
	}
	return true
}
