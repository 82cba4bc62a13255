package mark

import (
	"maps"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Stage is how far a snapshot has come through the trash.
type Stage int

// The stages.
const (
	// Unmarked is also a backup's copy of a marked content, and one that was bound again.
	Unmarked Stage = iota
	// Unfinished is a copy that has yet to get its marks. They need its UID.
	Unfinished
	Trashed
	// Kept has lost its deadline.
	Kept
	// Expired is owed no further time in the trash.
	Expired
)

// Snapshot is the marks that count on a VolumeSnapshotContent. They belong to that object, and to one VolumeSnapshot.
type Snapshot struct {
	Stage Stage
	// Deadline is zero unless it is Trashed. It is also zero if it is no time, which keeps the snapshot.
	Deadline time.Time
	owner    string
}

// OfSnapshot takes a content's metadata, and the UID in its reference to its VolumeSnapshot.
func OfSnapshot(content *metav1.ObjectMeta, boundTo types.UID) Snapshot {
	m := Snapshot{owner: string(content.UID) + "/" + string(boundTo)}
	owner, hasOwner := content.Annotations[wellknown.AnnMarkedFor]
	deadline, hasDeadline := content.Annotations[wellknown.AnnDeleteAt]
	switch {
	case hasOwner && owner == content.Name:
		m.Stage = Unfinished
	case owner != m.owner:
	case hasDeadline:
		m.Stage = Trashed
		m.Deadline, _ = time.Parse(time.RFC3339, strings.TrimSpace(deadline))
	case metav1.HasAnnotation(*content, wellknown.AnnWaited):
		m.Stage = Expired
	default:
		m.Stage = Kept
	}
	return m
}

// Until gives it a deadline, rounded up to a second.
func (m Snapshot) Until(deadline time.Time) Change {
	c := m.Keep()
	c[wellknown.AnnDeleteAt] = new(deadline.Add(time.Second - 1).UTC().Format(time.RFC3339))
	return c
}

// Keep takes its deadline away.
func (m Snapshot) Keep() Change {
	c := m.Clear()
	c[wellknown.AnnMarkedFor] = &m.owner
	return c
}

// Expire ends its time in the trash.
func (m Snapshot) Expire() Change {
	c := m.Keep()
	c[wellknown.AnnWaited] = new("yes")
	return c
}

// Clear removes every mark.
func (Snapshot) Clear() Change {
	return Change{wellknown.AnnMarkedFor: nil, wellknown.AnnDeleteAt: nil, wellknown.AnnWaited: nil}
}

// TrashName is the name of the copy that keeps a deleted content's snapshot.
func TrashName(content types.UID) string { return "trash-" + string(content) }

// ImportOf returns a pre-provisioned content for the snapshot in another's status, or else its spec. It has the policy Retain,
// the other's Secret, node and period, and none of the marks that belong to that object.
func ImportOf(from *snapshotv1.VolumeSnapshotContent, name string) *snapshotv1.VolumeSnapshotContent {
	c := &snapshotv1.VolumeSnapshotContent{
		TypeMeta:   metav1.TypeMeta{APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshotContent"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}, Annotations: map[string]string{}},
		Spec:       *from.Spec.DeepCopy(),
	}
	c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain
	if from.Status != nil && from.Status.SnapshotHandle != nil {
		c.Spec.Source = snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: from.Status.SnapshotHandle}
	}
	c.Spec.VolumeSnapshotRef.ResourceVersion = ""
	// Other labels stay behind, since backup tools find the contents to delete by theirs.
	for _, key := range []string{wellknown.LabelSnapshotNode, wellknown.LabelClassDeleteAfter} {
		if value, found := from.Labels[key]; found {
			c.Labels[key] = value
		}
	}
	maps.Copy(c.Annotations, from.Annotations)
	for _, key := range []string{
		wellknown.AnnMarkedFor, wellknown.AnnDeleteAt, wellknown.AnnWaited, wellknown.AnnRestoredFrom, wellknown.AnnDismiss,
		wellknown.AnnSnapshotBeingCreated, wellknown.AnnSnapshotBeingDeleted, wellknown.AnnSnapshotRequest,
		wellknown.AnnImportChecked, wellknown.AnnSnapshotExpired, wellknown.AnnSnapshotMemberOf, corev1.LastAppliedConfigAnnotation,
	} {
		delete(c.Annotations, key)
	}
	if volume := from.Spec.Source.VolumeHandle; volume != nil {
		c.Annotations[wellknown.AnnVolumeHandle] = *volume
	}
	return c
}
