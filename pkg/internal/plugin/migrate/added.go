package migrate

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/csi-outrigger/outrigger/pkg/app"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// ownFlags are Outrigger's, apart from the one that a migration writes itself.
var ownFlags = sync.OnceValue(func() map[string]app.Flag {
	flags := app.Flags()
	delete(flags, "controllers")
	return flags
})

// additions are the flags of Options.Args.
type additions struct {
	args arguments
	// placed has the names of those that some Outrigger got.
	placed map[string]bool
}

func parseAdditions(words []string) (additions, error) {
	added := additions{placed: map[string]bool{}}
	for _, word := range words {
		name, value, hasValue := strings.Cut(strings.TrimLeft(word, "-"), "=")
		flag, known := ownFlags()[name]
		switch {
		case name == "controllers":
			return added, errors.New("--arg cannot choose the roles; use migrate's own --controllers")
		case !known:
			return added, fmt.Errorf("--arg has %q, which is not a flag of Outrigger; write one flag, as --arg=--audit-interval=1h", word)
		case !hasValue && !flag.IsBool:
			return added, fmt.Errorf("--arg has %q, which lacks a value; write --arg=--%s=VALUE", word, name)
		case !hasValue:
			value = "true"
		}
		added.args = append(added.args, argument{name: name, value: value, bare: !hasValue, own: true})
	}
	return added, nil
}

// addTo gives an Outrigger the flags that are for it.
func (a additions) addTo(s *sidecar) {
	for _, arg := range a.args {
		if !s.takes(arg.name) {
			continue
		}
		a.placed[arg.name] = true
		// What a role had from its sidecar would beat the flag for every role.
		for _, name := range s.controllers() {
			own := name + "-" + arg.name
			if _, isAddedToo := a.args.get(own); !isAddedToo && slices.Contains(role.TuningFlags(), arg.name) {
				s.args = s.args.without(own)
			}
		}
		s.args.put(arg)
	}
}

// takes reports whether a flag is for this Outrigger. A role that a flag turns on runs beside the provisioner, so that there is one.
func (s *sidecar) takes(flag string) bool {
	runs := func(name string) bool {
		spec, _ := roles.All().Named(name)
		mayBeTurnedOn := spec.TurnedOnBy != "" && slices.Contains(s.roles, wellknown.RoleProvisioner)
		return slices.Contains(s.roles, name) || mayBeTurnedOn || spec.RunsWith != "" && s.runs(spec)
	}
	owners := ownFlags()[flag].Roles
	return s.hasRole() && (len(owners) == 0 || slices.ContainsFunc(owners, runs))
}

// checkPlaced fails for a flag that would have no effect.
func (a additions) checkPlaced() error {
	for _, arg := range a.args {
		if owners := ownFlags()[arg.name].Roles; !a.placed[arg.name] && len(owners) > 0 {
			return fmt.Errorf("--arg has --%s, but no Outrigger here runs the %s; check --controllers", arg.name, owners[0])
		}
	}
	return nil
}

// checkOwnFlags fails if Outrigger would refuse to start because of a flag that upstream has never read.
func (s *sidecar) checkOwnFlags() error {
	if !slices.ContainsFunc(s.args, func(arg argument) bool { return arg.own }) {
		return nil
	}
	var all, others []string
	for _, arg := range s.args {
		word := "--" + arg.name + "=" + s.expand(arg.value)
		// Only the pod can tell whether these are right.
		if strings.Contains(word, "$(") || arg.name == "node-deployment" {
			continue
		}
		if all = append(all, word); !arg.own {
			others = append(others, word)
		}
	}
	if err := app.CheckArgs(all); err != nil && app.CheckArgs(others) == nil {
		return fmt.Errorf("with these flags Outrigger would not start: %w", err)
	}
	return nil
}

// runningRoles are the roles of an Outrigger, with those that a flag or another role turns on.
func (s *sidecar) runningRoles() role.List {
	return slices.DeleteFunc(roles.All(), func(spec role.Spec) bool { return !s.runs(spec) })
}

func (s *sidecar) runs(spec role.Spec) bool {
	byAll := slices.Contains(s.roles, "all") && role.IsInAll(spec)
	byFlag := spec.TurnedOnBy != "" && !slices.Contains([]string{"", "false", "0s"}, canonical(s.value(spec.TurnedOnBy)))
	other, hasOther := roles.All().Named(spec.RunsWith)
	return slices.Contains(s.roles, spec.Name) || byAll || byFlag || hasOther && s.runs(other)
}
