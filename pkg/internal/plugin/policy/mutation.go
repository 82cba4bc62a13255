package policy

import (
	"fmt"
	"strconv"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

// The policy knows a sidecar as sidecars.Container.Upstream does, so that it outlasts a chart that renames or adds containers.
const (
	containersOfPod = `object.spec.containers.transformList(i, c, {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)}) +
object.spec.?initContainers.orValue([]).transformList(i, c, {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)})`

	describedContainers = `variables.containers.map(c, {
  "path": c.path,
  "spec": c.spec,
  "image": dyn(c.spec.image.split("@")[0].find("[^/]*$")),
  "words": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([]))
})`

	upstreamsContainers = `variables.described.filter(c,
  !c.image.contains("outrigger") && !c.words.exists(w, w.contains("--controllers="))
).map(c, {
  "path": c.path,
  "spec": c.spec,
  "image": c.image,
  "words": c.words,
  "role": dyn((c.image.replace(":", "_") + (c.words.exists(w, w.contains("-csi-address")) ? "_csi-" + c.spec.name : ""))
    .find(%s).find(%s).replace("-", ""))
})`

	// A stand-in has no shell, so a container that a script starts would never run again.
	swappedContainers = `variables.upstream.filter(c, c.role in variables.images && %s &&
  (!has(c.spec.command) || c.spec.command[0].find("[^/]*$").matches(%s) && !c.spec.command[0].endsWith(".sh")))`
)

func variables(chosen []string, image standIns) []admissionv1.Variable {
	var images, programs []string
	for _, name := range chosen {
		images = append(images, fmt.Sprintf("  %q: %q", name, image.of(name)))
		programs = append(programs, fmt.Sprintf("%q: %q", name, "/"+role.Program(name)))
	}
	anyRole := strings.Join(roles.All().Names(role.HasUpstream), "|")
	anyName := anyRole + "|liveness-?probe|health-monitor"
	upstream := fmt.Sprintf(upstreamsContainers, strconv.Quote(sidecars.NamePattern()), strconv.Quote(anyName))
	return []admissionv1.Variable{
		{Name: "images", Expression: "{\n" + strings.Join(images, ",\n") + "\n}"},
		{Name: "programs", Expression: "{" + strings.Join(programs, ", ") + "}"},
		{Name: "containers", Expression: containersOfPod},
		{Name: "described", Expression: describedContainers},
		{Name: "upstream", Expression: upstream},
		{Name: "swapped", Expression: fmt.Sprintf(swappedContainers, isNotKept(), strconv.Quote("^("+anyRole+")$|"+sidecars.NamePattern()))},
	}
}

// isNotKept holds for a container that does no work which its stand-in would not do.
func isNotKept() string {
	var flags []string
	for _, spec := range roles.All() {
		if spec.Upstream != nil && spec.Upstream.KeptFor != "" {
			flags = append(flags, spec.Upstream.KeptFor)
		}
	}
	isGiven, isOff := "^--?("+strings.Join(flags, "|")+")(=|$)", "=(0|f|F|false|False|FALSE)$"
	return fmt.Sprintf("!c.words.exists(w, w.matches(%q) && !w.matches(%q))", isGiven, isOff)
}

// patch is one expression, so that a pod gets all of it or none.
func patch(chosen []string) string {
	steps := []string{
		step("true", "replace", "/image", "variables.images[c.role]"),
		step("has(c.spec.command)", "replace", "/command/0", "variables.programs[c.role]"),
		step("!has(c.spec.command)", "add", "/command", "[variables.programs[c.role]]"),
	}
	for _, name := range chosen {
		steps = append(steps, oldDefaults(name)...)
	}
	// These would run a program that a stand-in does not have.
	for _, field := range []string{"startupProbe", "livenessProbe", "readinessProbe", "lifecycle.postStart", "lifecycle.preStop"} {
		runsProgram := "c.spec.?" + strings.ReplaceAll(field, ".", ".?") + ".?exec.hasValue()"
		steps = append(steps, step(runsProgram, "remove", "/"+strings.ReplaceAll(field, ".", "/"), ""))
	}
	// A pod with a liveness probe alone is no controller.
	isController := fmt.Sprintf(`variables.upstream.exists(c, !(c.role in ["", %q]))`, role.LivenessProbe)
	return "!" + isController + " ? [] :\n" + strings.Join(steps, " +\n")
}

func step(condition, op, path, value string) string {
	if value != "" {
		value = ", value: " + value
	}
	return fmt.Sprintf("variables.swapped.map(c, %s,\n  JSONPatch{op: %q, path: c.path + %q%s})", condition, op, path, value)
}

// oldDefaults spells out what an image's release had as its defaults. They go first, so that the container's own flags win.
func oldDefaults(name string) (steps []string) {
	spec, _ := roles.All().Named(name)
	if spec.Upstream == nil {
		return nil
	}
	for _, old := range spec.Upstream.OldDefaults {
		isOld := fmt.Sprintf(`c.role == %q && !c.image.matches("^(ose|origin)-") && c.image.matches(%q)`, name, releasesBefore(old))
		steps = append(steps, step(isOld, "add", "/command/1", strconv.Quote("--"+old.Flag+"="+old.Value)))
	}
	return steps
}

// releasesBefore matches the name and tag of an image that had an old default.
func releasesBefore(old role.OldDefault) string {
	var releases []string
	for major := range old.Before {
		releases = append(releases, fmt.Sprintf("%d[.][0-9]+", major))
	}
	for minor := range old.BeforeMinor {
		releases = append(releases, fmt.Sprintf("%d[.]%d", old.Before, minor))
	}
	return "(csi|external)[-_][^:]*:v?(" + strings.Join(releases, "|") + ")[.][0-9]|" +
		":.*(csi|external)[-_][a-z]+[-_]v?(" + strings.Join(releases, "|") + ")[.][0-9]"
}
