package app

import (
	"slices"

	"github.com/spf13/pflag"

	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

// Flag describes one of the sidecar's flags, for a program that writes its command line.
type Flag struct {
	// IsBool says that it needs no value.
	IsBool bool
	// Roles are those that it is for. None means the whole process.
	Roles []string
}

// Flags returns the sidecar's flags by name, without the retired ones.
func Flags() map[string]Flag {
	o, all := newOptions(roles.All()), map[string]Flag{}
	o.flags.VisitAll(func(f *pflag.Flag) {
		flag := Flag{IsBool: f.NoOptDefVal != ""}
		for _, r := range o.roles {
			if slices.Contains(r.flags, f.Name) {
				flag.Roles = append(flag.Roles, r.spec.Name)
			}
		}
		if !f.Hidden {
			all[f.Name] = flag
		}
	})
	return all
}

// CheckArgs returns the mistake for which the sidecar would refuse those arguments, if there is one.
func CheckArgs(args []string) error {
	_, err := parseOptions(roles.All(), "outrigger", args)
	return err
}
