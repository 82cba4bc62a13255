package translate

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// ClassSnapshotPeriod reads the delete-after of a VolumeSnapshotClass, which may be nil. An annotation beats a parameter.
// A key that was meant to be that one is an error, so that a slip of the finger loses nothing.
func ClassSnapshotPeriod(class *snapshotv1.VolumeSnapshotClass) (period time.Duration, found bool, err error) {
	if class == nil {
		return 0, false, nil
	}
	for _, from := range []map[string]string{class.Annotations, class.Parameters} {
		if value, found := from[wellknown.ClassDeleteAfter]; found {
			return parsePeriod("VolumeSnapshotClass "+class.Name, value)
		}
	}
	for _, from := range []map[string]string{class.Annotations, class.Parameters, class.Labels} {
		for _, key := range slices.Sorted(maps.Keys(from)) {
			if meantKey(key) == wellknown.ClassDeleteAfter {
				const format = "VolumeSnapshotClass %s: %s has no effect; did you mean the annotation %s?"
				return 0, true, fmt.Errorf(format, class.Name, key, wellknown.ClassDeleteAfter)
			}
		}
	}
	return 0, false, nil
}

// SnapshotPeriod is how long a content's snapshot outlives it: its own value, or else its class's, or else the last that its class had.
func SnapshotPeriod(content *metav1.ObjectMeta, class *snapshotv1.VolumeSnapshotClass) (time.Duration, error) {
	period, found, err := ClassSnapshotPeriod(class)
	if own, hasOwn := content.Annotations[wellknown.AnnDeleteAfter]; hasOwn {
		period, _, err = parsePeriod("VolumeSnapshotContent "+content.Name, own)
	} else if noted, wasNoted := content.Labels[wellknown.LabelClassDeleteAfter]; wasNoted && !found {
		period, _, err = parsePeriod("the former class of VolumeSnapshotContent "+content.Name, noted)
	}
	return period, err
}

// SnapshotPeriodLabel is the value of wellknown.LabelClassDeleteAfter for a class, or "" if that has no period.
func SnapshotPeriodLabel(class *snapshotv1.VolumeSnapshotClass) string {
	switch period, found, err := ClassSnapshotPeriod(class); {
	case !found:
		return ""
	case err != nil:
		return "mistyped"
	default:
		return period.Round(time.Second).String()
	}
}

func parsePeriod(of, value string) (period time.Duration, found bool, err error) {
	if period, err = ParseDuration(value); err != nil {
		err = fmt.Errorf("%s: %s: %w", of, wellknown.ClassDeleteAfter, err)
	}
	return period, true, err
}

// IsOwnKey reports whether a class's parameter is Outrigger's, and so never reaches the driver.
func IsOwnKey(key string) bool { return strings.HasPrefix(key, wellknown.Prefix) }
