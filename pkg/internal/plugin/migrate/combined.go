package migrate

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// combinedProgram is upstream's one program for several controllers. Its flags are the sidecars', with a role's prefix.
const combinedProgram = "csi-sidecars"

// combinedSpec describes that program as if it were one more sidecar.
func combinedSpec() role.Spec {
	flags := []string{"controllers", "master", "resync"}
	for _, spec := range slices.DeleteFunc(roles.All(), func(spec role.Spec) bool { return !role.IsCombinable(spec) }) {
		for word := range strings.FieldsSeq(string(role.UpstreamFlags + " " + spec.Upstream.Flags)) {
			flags = append(flags, spec.Name+"-"+word)
		}
	}
	return role.Spec{
		Name:     strings.TrimPrefix(combinedProgram, "csi-"),
		Upstream: &role.Upstream{Flags: role.FlagNames(strings.Join(flags, " ")), ReadsKubeconfigVariable: true},
	}
}

// readAllCombined returns its containers in a list, unless only the liveness probe is to be replaced.
func (w *workload) readAllCombined(file *manifest.File, list *yaml.Node) (found []*sidecar, _ error) {
	for _, container := range manifest.Items(list) {
		if !identify(container).IsCombined() || slices.Equal(w.choice, []string{role.LivenessProbe}) {
			continue
		}
		s, err := readCombined(w, container)
		if err != nil {
			return nil, w.cannotReplace(file, container, err)
		}
		found = append(found, s)
	}
	return found, nil
}

// readCombined reads it as the Outrigger that it will be. It goes whole, since no Outrigger leads while it holds its Lease.
func readCombined(w *workload, container *yaml.Node) (*sidecar, error) {
	s, err := readSidecar(w, container, combinedSpec())
	if err != nil {
		return nil, err
	}
	s.roles = strings.FieldsFunc(s.value("controllers"), func(r rune) bool { return r == ',' || r == ' ' })
	if len(s.roles) == 0 {
		return nil, errors.New("its --controllers names none")
	}
	for _, name := range s.roles {
		if spec, known := roles.All().Named(name); !known || !role.IsCombinable(spec) {
			return nil, fmt.Errorf("its --controllers has %q, which Outrigger cannot stand in for", name)
		}
		if !slices.Contains(w.choice, name) {
			s.notef("its %s is replaced too, since all its controllers share one Lease.", name)
		}
	}
	given := s.args.without("controllers")
	s.args = nil
	for _, arg := range given {
		s.addCombinedArg(arg)
	}
	s.lendAttachersFlags(given)
	return s, s.checkPerNode(given)
}

// addCombinedArg takes the prefix off a flag that only one role has.
func (s *sidecar) addCombinedArg(arg argument) {
	name, flag, _ := strings.Cut(arg.name, "-")
	spec, hasPrefix := roles.All().Named(name)
	switch {
	case hasPrefix && !slices.Contains(s.roles, name):
		s.notef("dropped --%s, since it runs no %s.", arg.name, name)
		return
	case hasPrefix && !spec.Tuning.Has(flag) && spec.Aliases()[flag] == "":
		arg.name = flag
		s.args = s.args.without(flag)
	}
	s.args = append(s.args, arg)
}

// lendAttachersFlags spells out the values that csi-sidecars takes from the attacher's flags for other controllers.
func (s *sidecar) lendAttachersFlags(given arguments) {
	lend := func(flag, to string) {
		arg, isGiven := given.get(wellknown.RoleAttacher + "-" + flag)
		_, hasOwn := s.args.get(to + "-" + flag)
		if isGiven && !hasOwn && slices.Contains(s.roles, to) {
			s.args.set(to+"-"+flag, arg.value)
		}
	}
	lend("timeout", wellknown.RoleProvisioner)
	lend("default-fstype", wellknown.RoleProvisioner)
	lend("worker-threads", wellknown.RoleProvisioner)
	lend("worker-threads", wellknown.RoleResizer)
}

// checkPerNode fails if only some of the controllers are confined to their node, which Outrigger's one flag cannot say.
func (s *sidecar) checkPerNode(given arguments) error {
	var perNode, others []string
	for _, name := range s.roles {
		if arg, _ := given.get(name + "-node-deployment"); canonical(s.expand(arg.value)) == "true" {
			perNode = append(perNode, name)
		} else {
			others = append(others, name)
		}
	}
	if len(perNode) > 0 && len(others) > 0 {
		return fmt.Errorf("--%s-node-deployment would confine the %s too; run them in two containers", perNode[0], others[0])
	}
	return nil
}
