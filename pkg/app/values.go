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
)

// The feature gates that do something.
const (
	gateTopology       = "Topology"
	gateCrossNamespace = "CrossNamespaceVolumeDataSource"
	gateAttributes     = "VolumeAttributesClass"
	gateErrorCodes     = "MutableCSINodeAllocatableCount"
	gateReleaseOnExit  = "ReleaseLeaderElectionOnExit"
	gateLoggingAlpha   = "LoggingAlphaOptions"
	gateLoggingBeta    = "LoggingBetaOptions"
)

func gateDefaults() map[string]bool {
	return map[string]bool{
		gateTopology: true, gateCrossNamespace: false, gateAttributes: true, gateErrorCodes: true,
		gateReleaseOnExit: true, gateLoggingAlpha: true, gateLoggingBeta: true,
	}
}

// removedGates are gates that older manifests pass. Their features are always on.
func removedGates() []string {
	return []string{"HonorPVReclaimPolicy", "ContextualLogging", "CSINodeInfo", "CSIStorageCapacity", "PreventVolumeModeConversion", "VolumeSnapshotDataSource", "VolumePVCDataSource"}
}

func gateHelp() string {
	var gates []string
	for _, name := range slices.Sorted(maps.Keys(gateDefaults())) {
		gates = append(gates, fmt.Sprintf("%s=%t", name, gateDefaults()[name]))
	}
	return "The gates and their defaults: " + strings.Join(gates, ", ") + "."
}

// entries splits a comma list of pairs, and calls each for every one.
func entries(list, separator string, each func(key, value string, paired bool) error) error {
	for entry := range strings.SplitSeq(list, ",") {
		if entry = strings.TrimSpace(entry); entry != "" {
			key, value, paired := strings.Cut(entry, separator)
			if err := each(strings.TrimSpace(key), strings.TrimSpace(value), paired); err != nil {
				return err
			}
		}
	}
	return nil
}

// gates is --feature-gates. Repeats merge.
type gates map[string]bool

func (g *gates) Type() string   { return "gates" }
func (g *gates) String() string { return "" }

func (g *gates) Set(list string) error {
	return entries(list, "=", func(name, value string, _ bool) (err error) {
		_, known := gateDefaults()[name]
		if !known && !slices.Contains(removedGates(), name) && name != "AllAlpha" && name != "AllBeta" {
			return fmt.Errorf("unknown gate %s; did you mean %s?", name, nearest(name, slices.Sorted(maps.Keys(gateDefaults()))))
		}
		if (*g)[name], err = strconv.ParseBool(value); err != nil {
			return fmt.Errorf("write %s=true or %s=false", name, name)
		}
		return nil
	})
}

func (g *gates) enabled(name string) bool {
	stage := map[string]string{gateCrossNamespace: "AllAlpha", gateErrorCodes: "AllBeta"}[name]
	for _, key := range []string{name, stage} {
		if on, set := (*g)[key]; set {
			return on
		}
	}
	return gateDefaults()[name]
}

func (g *gates) removed() []string {
	return slices.DeleteFunc(removedGates(), func(name string) bool { _, set := (*g)[name]; return !set })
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
			return fmt.Errorf("unknown operation %q; the operations are create, delete, publish and unpublish", key)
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
