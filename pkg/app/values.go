package app

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

// entries splits a comma list of pairs, and calls each for every one.
func entries(list, separator string, each func(key, value string, paired bool) error) error {
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		if entry != "" {
			key, value, paired := strings.Cut(entry, separator)
			if err := each(strings.TrimSpace(key), strings.TrimSpace(value), paired); err != nil {
				return err
			}
		}
	}
	return nil
}

// labelMap is --leader-election-labels.
type labelMap map[string]string

func (m *labelMap) Type() string   { return "labels" }
func (m *labelMap) String() string { return "" }

func (m *labelMap) Set(list string) error {
	*m = labelMap{}
	return entries(list, ":", func(key, value string, paired bool) error {
		if !paired || len(validation.IsQualifiedName(key))+len(validation.IsValidLabelValue(value)) > 0 {
			return fmt.Errorf("write valid labels as key:value,key:value")
		}
		(*m)[key] = value
		return nil
	})
}

// opLimits is a number for each operation.
type opLimits struct {
	values *map[driver.Op]float64
	whole  bool
}

func (l *opLimits) Type() string   { return "limits" }
func (l *opLimits) String() string { return "" }

func (l *opLimits) Set(list string) error {
	if *l.values == nil {
		*l.values = map[driver.Op]float64{}
	}
	return entries(list, "=", func(key, value string, paired bool) error {
		ops := []driver.Op{driver.Op(key)}
		if !paired {
			ops, value = driver.Ops(), key
		}
		if !slices.Contains(driver.Ops(), ops[0]) {
			return fmt.Errorf("unknown operation %q; the operations are %s", key, listOps())
		}
		limit, err := strconv.ParseFloat(value, 64)
		if inRange := limit == 0 || limit >= 1e-3 && limit <= 1e6; err != nil || !inRange || l.whole && limit != math.Trunc(limit) {
			return fmt.Errorf("%q is not a usable limit; give a number above zero, or 0 for none", value)
		}
		for _, op := range ops {
			(*l.values)[op] = limit
		}
		return nil
	})
}

func listOps() string {
	var names []string
	for _, op := range driver.Ops() {
		names = append(names, string(op))
	}
	return strings.Join(names, ", ")
}

// The feature gates that belong to no role.
func gateTopology() role.Gate { return role.Gate{Name: "Topology", Default: true} }
func gateReleaseOnExit() role.Gate {
	return role.Gate{Name: "ReleaseLeaderElectionOnExit", Default: true}
}

func loggingGates() []role.Gate {
	return []role.Gate{{Name: "LoggingAlphaOptions", Default: true}, {Name: "LoggingBetaOptions", Default: true}}
}

// retiredGates are those that older manifests pass. Their features are always on.
func retiredGates() []string {
	return []string{
		"HonorPVReclaimPolicy", "ContextualLogging", "CSINodeInfo", "CSIStorageCapacity",
		"PreventVolumeModeConversion", "VolumeSnapshotDataSource", "VolumePVCDataSource",
	}
}

// gateFlag is --feature-gates. Repeats merge.
type gateFlag struct {
	// defaults holds the gates that do something.
	defaults map[string]bool
	given    role.Gates
}

func newGateFlag(specs role.List) gateFlag {
	gates := append(loggingGates(), gateTopology(), gateReleaseOnExit())
	for _, spec := range specs {
		gates = append(gates, spec.Gates...)
	}
	g := gateFlag{defaults: map[string]bool{}, given: role.Gates{}}
	for _, gate := range gates {
		g.defaults[gate.Name] = gate.Default
	}
	return g
}

func (g *gateFlag) Type() string   { return "gates" }
func (g *gateFlag) String() string { return "" }

func (g *gateFlag) Set(list string) error {
	return entries(list, "=", func(name, value string, _ bool) error {
		on, err := strconv.ParseBool(value)
		if err != nil {
			return fmt.Errorf("write %s=true or %s=false", name, name)
		}
		g.given[name] = on
		return nil
	})
}

// unknown returns the gates that were given and mean nothing here.
func (g *gateFlag) unknown() []string {
	accepted := slices.Concat(slices.Collect(maps.Keys(g.defaults)), retiredGates(), []string{"AllAlpha", "AllBeta"})
	return slices.DeleteFunc(slices.Sorted(maps.Keys(g.given)), func(name string) bool { return slices.Contains(accepted, name) })
}

func (g *gateFlag) help() string {
	var gates []string
	for _, name := range slices.Sorted(maps.Keys(g.defaults)) {
		gates = append(gates, fmt.Sprintf("%s=%t", name, g.defaults[name]))
	}
	return "The gates and their defaults: " + strings.Join(gates, ", ") + "."
}
