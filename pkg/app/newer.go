package app

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// A stand-in image gets the arguments of whichever release of upstream a chart was written for.
// What only a newer one has is ignored with a warning, if its name and its value show that to be safe.

var (
	// onlyTunes matches the flags that set how fast or how loud a sidecar works.
	onlyTunes = regexp.MustCompile(`-(timeout|interval|interval-start|interval-max|qps|burst|threads|workers)$|^(log|metrics|tracing)-`)
	// mayGuardData matches the names whose value could decide what is deleted.
	mayGuardData = regexp.MustCompile(`(?i)delet|reclaim|retain|retention|protect|prevent|finalizer|dry-?run`)
)

// ignoreNewerFlag warns of an unknown flag, or returns why the sidecar cannot start with it.
func (o *options) ignoreNewerFlag(name, value string) error {
	known := o.flags.Names()
	if o.standsInFor == "" || !mayIgnoreFlag(strings.ReplaceAll(name, "_", "-"), value, known) {
		return o.refuseUnknown("flag --"+name, "--"+nearest(name, known))
	}
	o.flags.Warn("ignoring --" + name + ", which this release of Outrigger does not have")
	return nil
}

// checkUnknownGates is the same for the feature gates.
func (o *options) checkUnknownGates() error {
	known := slices.Sorted(maps.Keys(o.gates.defaults))
	for _, name := range o.gates.unknown() {
		if o.standsInFor == "" || !mayIgnoreGate(name, o.gates.given[name], known) {
			return o.refuseUnknown("gate "+name+" in --feature-gates", nearest(name, known))
		}
		o.flags.Warn("ignoring the feature gate " + name + ", which this release of Outrigger does not have")
	}
	return nil
}

func (o *options) refuseUnknown(what, likely string) error {
	if o.standsInFor == "" {
		return fmt.Errorf("unknown %s; did you mean %s?", what, likely)
	}
	return fmt.Errorf("unknown %s; did you mean %s? If a newer upstream has it, it may not be safe to ignore: "+
		"remove it, or use upstream's image or a newer Outrigger", what, likely)
}

// mayIgnoreFlag refuses any other flag that is on, since that could limit which volumes are the sidecar's.
func mayIgnoreFlag(name, value string, known []string) bool {
	isHarmless := onlyTunes.MatchString(name) || value == "false"
	return isHarmless && !mayGuardData.MatchString(name) && !isSlip(name, known)
}

// mayIgnoreGate holds because without a gate's feature, the stand-in acts as the release before it.
func mayIgnoreGate(name string, isOn bool, known []string) bool {
	return !isSlip(name, known) && (!isOn || !mayGuardData.MatchString(name))
}

// isSlip reports whether a name is most likely a known one, mistyped. Upstream would not start either.
func isSlip(name string, known []string) bool {
	const slip = 2
	return slices.ContainsFunc(known, func(other string) bool { return levenshtein.ComputeDistance(name, other) <= slip })
}
