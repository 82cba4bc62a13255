package app

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/pflag"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

// parseOptions reads a command line. Its error is one line that names the flag.
func parseOptions(specs role.List, program string, args []string) (*options, error) {
	o := newOptions(specs)
	o.flags.SetOutput(io.Discard)
	o.standsInFor = sidecarNamed(specs, program)
	args, err := o.respell(args)
	if err == nil {
		err = o.flags.Parse(args)
	}
	if err != nil || o.version {
		return o, err
	}
	for _, arg := range o.flags.Args() {
		// Templates leave empty strings behind, and "--flag true" means what it says.
		if arg != "" && arg != "true" {
			return o, fmt.Errorf("unexpected argument %q; a flag that is true or false takes its value after an = sign", arg)
		}
	}
	if err := o.checkUnknownGates(); err != nil {
		return o, err
	}
	o.standIn()
	o.noteRetired()
	o.inherit()
	return o, o.flags.Validate()
}

// respell lets a flag have one dash, as with upstream's attacher, and underscores for its dashes.
func (o *options) respell(args []string) ([]string, error) {
	out := slices.Clone(args)
	for i := 0; i < len(out) && out[i] != "--"; i++ {
		if len(out[i]) < 2 || out[i][0] != '-' {
			continue
		}
		name, value, hasValue := strings.Cut(strings.TrimPrefix(out[i][1:], "-"), "=")
		flag := o.flags.Lookup(strings.ReplaceAll(name, "_", "-"))
		switch {
		case name == "h" || name == "help":
			return nil, pflag.ErrHelp
		case flag == nil && strings.TrimRight(out[i], "0123456789") == "-v":
		case flag == nil:
			if err := o.ignoreNewerFlag(name, value); err != nil {
				return nil, err
			}
			out[i] = ""
			if valueFollows := !hasValue && i+1 < len(out) && !strings.HasPrefix(out[i+1], "-"); valueFollows {
				out[i+1] = ""
			}
		case hasValue:
			out[i] = "--" + flag.Name + "=" + value
		default:
			out[i] = "--" + flag.Name
			if flag.NoOptDefVal == "" {
				i++ // its value may start with a dash too
			}
		}
	}
	return out, nil
}

func nearest(word string, known []string) string {
	return slices.MinFunc(known, func(a, b string) int {
		return levenshtein.ComputeDistance(word, a) - levenshtein.ComputeDistance(word, b)
	})
}

// bindRoles binds the shared flags for all roles, and then each role's own.
func (o *options) bindRoles(f *role.Flags) {
	o.tuning.Backoff = role.DefaultBackoff()
	o.tuning.Bind(f, "", func(meaning string) string { return meaning + " Sets every role." })
	for _, spec := range o.specs {
		r := &configuredRole{spec: spec, tuning: &o.tuning}
		if spec.Tuning != nil {
			r.tuning = spec.Tuning
			usage := func(string) string { return "The same for the " + spec.Name + " alone; beats the flag for every role." }
			r.flags = flagsAddedBy(f, func() { spec.Tuning.Bind(f, spec.Name+"-", usage) })
		}
		o.roles = append(o.roles, r)
	}
	for _, r := range o.roles {
		r.flags = append(r.flags, flagsAddedBy(f, func() { r.role = r.spec.New(f) })...)
		r.flags = append(r.flags, o.bindAliases(f, r.spec)...)
	}
}

// bindAliases binds upstream's other names of a role's shared flags, and returns them.
func (o *options) bindAliases(f *role.Flags, spec role.Spec) (names []string) {
	for _, alias := range slices.Sorted(maps.Keys(spec.Aliases())) {
		name := spec.Aliases()[alias]
		own := f.Lookup(spec.Name + "-" + name)
		f.Var(own.Value, spec.Name+"-"+alias, "Another name of --"+own.Name+".")
		if f.Lookup(alias) == nil {
			blank := role.NewFlags()
			new(role.Tuning).Bind(blank, "", func(string) string { return "" })
			flag := *blank.Lookup(name)
			flag.Name, flag.Usage = alias, "Upstream's name of --"+name+". Sets the roles whose upstream sidecars have it."
			f.AddFlag(&flag)
		}
		f.Lookup(spec.Name + "-" + alias).Annotations = own.Annotations
		names = append(names, alias, spec.Name+"-"+alias)
	}
	return names
}

func flagsAddedBy(f *role.Flags, bind func()) []string {
	known := f.Names()
	bind()
	return slices.DeleteFunc(f.Names(), func(name string) bool { return slices.Contains(known, name) })
}

// inherit gives each role the values of the shared flags, unless it has its own, and fills in the defaults that depend on other flags.
func (o *options) inherit() {
	for _, r := range o.roles {
		for _, name := range role.TuningFlags() {
			o.inheritFlag(r.spec, name)
		}
		if retuner, ok := r.role.(role.Retuner); ok {
			retuner.Retune(r.tuning)
		}
		if o.driver.limits.Adaptive && r.spec.Tuning.Has("worker-threads") && !o.hasGivenWorkers(r.spec) {
			r.tuning.Workers, r.tuning.WorkersPerClass = driver.MaxAdaptiveLimit, true
		}
		// A start beyond the default maximum is meant; only a given maximum caps it.
		if backoff := &r.tuning.Backoff; !o.flags.Changed("retry-interval-max") && backoff.Max == role.DefaultBackoff().Max {
			backoff.Max = max(backoff.Max, backoff.Start)
		}
	}
	if o.api.qps == 0 && o.flags.Changed("kube-api-burst") {
		o.api.qps = 5
	}
}

func (o *options) inheritFlag(spec role.Spec, name string) {
	if !spec.Tuning.Has(name) {
		return
	}
	spellings := spellingsOf(spec, name)
	if slices.ContainsFunc(spellings, func(spelling string) bool { return o.flags.Changed(spec.Name + "-" + spelling) }) {
		return
	}
	for _, spelling := range spellings {
		if shared := o.flags.Lookup(spelling); shared.Changed {
			_ = o.flags.Lookup(spec.Name + "-" + name).Value.Set(shared.Value.String()) // the two have the same type
		}
	}
}

// spellingsOf returns a shared flag's names for a role. The later one is the more particular.
func spellingsOf(spec role.Spec, name string) []string {
	spellings := []string{name}
	for alias, aliased := range spec.Aliases() {
		if aliased == name {
			spellings = append(spellings, alias)
		}
	}
	return spellings
}

func (o *options) hasGivenWorkers(spec role.Spec) bool {
	return slices.ContainsFunc(spellingsOf(spec, "worker-threads"), func(spelling string) bool {
		return o.flags.Changed(spelling) || o.flags.Changed(spec.Name+"-"+spelling)
	})
}

// What follows lets upstream's manifests run Outrigger as they are.

// livenessPort is livenessprobe's default.
const livenessPort = 9808

// sidecarNamed returns the role, or the liveness probe, whose upstream program has a name. It returns "" if there is none.
func sidecarNamed(specs role.List, program string) string {
	for _, name := range append(specs.Names(role.HasUpstream), role.LivenessProbe) {
		if program == role.Program(name) {
			return name
		}
	}
	return ""
}

// standIn makes a program with the name of one of upstream's sidecars do that one's job, so that only an image has to change.
func (o *options) standIn() {
	if o.standsInFor == "" || o.flags.Changed("controllers") {
		return
	}
	if o.standsInFor != role.LivenessProbe {
		o.controllers = []string{o.standsInFor}
		o.flags.Lookup("controllers").Changed = true
		return
	}
	o.controllers = []string{controllersNone}
	if o.liveness.endpoint == "" && o.http.endpoint != "" {
		// There, this address has the /healthz that probes the driver.
		o.liveness.endpoint, o.http.endpoint = o.http.endpoint, ""
	}
	if o.liveness.endpoint == "" && o.liveness.port == 0 {
		o.liveness.port = livenessPort
	}
}

// bindRetired accepts the flags that upstream has dropped and old manifests still pass.
func bindRetired(f *role.Flags) {
	for old, successor := range role.RenamedFlags() {
		flag := *f.Lookup(successor)
		flag.Name, flag.Hidden = old, true
		f.AddFlag(&flag)
	}
	for name, isBool := range role.RetiredFlags.All() {
		if isBool {
			f.Bool(name, false, "")
		} else {
			f.String(name, "", "")
		}
		f.Lookup(name).Hidden = true
	}
}

// noteRetired makes one warning of those that were given.
func (o *options) noteRetired() {
	var notes []string
	o.flags.Visit(func(f *pflag.Flag) {
		switch successor := role.RenamedFlags()[f.Name]; {
		case successor != "":
			o.flags.Lookup(successor).Changed = true
			notes = append(notes, fmt.Sprintf("--%s (taken as --%s)", f.Name, successor))
		case f.Hidden:
			notes = append(notes, "--"+f.Name+" (ignored)")
		}
	})
	for _, gate := range retiredGates() {
		if _, given := o.gates.given[gate]; given {
			notes = append(notes, "feature gate "+gate+" (ignored)")
		}
	}
	if len(notes) > 0 {
		o.flags.Warn("these have been removed upstream and can be dropped: " + strings.Join(notes, ", "))
	}
}
