package snapshottrash

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Request asks for a VolumeSnapshot back. Without a namespace or a name, it gets its old one.
type Request struct {
	Target          Target
	Namespace, Name string
	DryRun          bool
}

// plan is what a restore has found. Making it changes nothing.
type plan struct {
	// old has the snapshot now. It is nil if an earlier run has taken it over.
	old *Content
	// made is the new content. It has no UID until it is created.
	made            *Content
	namespace, name string
}

// originOf is the deleted VolumeSnapshot for which a restore made a content, as "namespace/name", and the content that it replaced.
func originOf(c *Content) (snapshot, content string) {
	snapshot, content, _ = strings.Cut(c.Annotations[wellknown.AnnRestoredFrom], ",")
	return snapshot, content
}

// isUnfinished says that a restore made it, and no VolumeSnapshot has taken it yet.
func isUnfinished(c *Content) bool {
	origin, _ := originOf(c)
	return origin != "" && c.Spec.VolumeSnapshotRef.UID == "" && c.DeletionTimestamp == nil
}

func (t Target) wasRestoredAs(c *Content) bool {
	snapshot, content := originOf(c)
	return snapshot != "" && (content == t.Content || t.Content == "" && snapshot == t.Namespace+"/"+t.Snapshot)
}

// isOnItsWayOut says that a content is to be replaced. A plain retained one stays, since a backup tool may go by it.
func isOnItsWayOut(c *Content) bool {
	return marksOf(c).Stage != mark.Unmarked || c.DeletionTimestamp != nil || deletes(c)
}

// mayBeDeleted says that the driver may have been asked to delete its snapshot.
func mayBeDeleted(c *Content) bool {
	stage := marksOf(c).Stage
	period, err := translate.SnapshotPeriod(&c.ObjectMeta, nil)
	isOwedTime := stage == mark.Trashed || stage != mark.Expired && (period > 0 || err != nil)
	return c.DeletionTimestamp != nil && deletes(c) && !isOwedTime
}

// snapshot returns nil for one that does not exist, or is being deleted. A content's reference can hold any text.
func (t Trash) snapshot(ctx context.Context, namespace, name string) (*snapshotv1.VolumeSnapshot, error) {
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return nil, nil
	}
	found, err := survey.Find(ctx, t.Client.VolumeSnapshots(namespace).Get, name)
	if found == nil || found.DeletionTimestamp != nil {
		return nil, err
	}
	return found, nil
}

// candidates sorts the contents that a target means. Deleted has one for each snapshot.
type candidates struct{ deleted, restored, live []*Content }

func (t Trash) candidates(ctx context.Context, target Target) (found candidates, _ error) {
	all, err := t.all(ctx)
	if err != nil {
		return found, err
	}
	for _, c := range slices.DeleteFunc(all, func(c *Content) bool { return !target.means(c) && !target.wasRestoredAs(c) }) {
		ref := c.Spec.VolumeSnapshotRef
		its, err := t.snapshot(ctx, ref.Namespace, ref.Name)
		if err != nil {
			return found, err
		}
		isLive := its != nil && its.UID == ref.UID
		wasBound := ref.UID != "" || marksOf(c).Stage != mark.Unmarked
		switch {
		case isUnfinished(c), isLive && target.wasRestoredAs(c):
			found.restored = append(found.restored, c)
		case isLive, !wasBound:
			found.live = append(found.live, c)
		case statusOf(c).SnapshotHandle != nil:
			found.addDeleted(c)
		}
	}
	return found, nil
}

// addDeleted prefers a content in the trash to others of the same snapshot.
func (found *candidates) addDeleted(c *Content) {
	i := slices.IndexFunc(found.deleted, func(other *Content) bool { return isSameSnapshot(c, other) })
	if i < 0 {
		found.deleted = append(found.deleted, c)
	} else if isTrashed(c) && !isTrashed(found.deleted[i]) {
		found.deleted[i] = c
	}
}

// sameAs returns one of the others that has a content's snapshot, or nil.
func sameAs(c *Content, others []*Content) *Content {
	if i := slices.IndexFunc(others, func(other *Content) bool { return isSameSnapshot(c, other) }); i >= 0 {
		return others[i]
	}
	return nil
}

// choose finishes an earlier restore before it starts another.
func (found candidates) choose(req Request) (old, made *Content, _ error) {
	if i := slices.IndexFunc(found.restored, isUnfinished); i >= 0 {
		return sameAs(found.restored[i], found.deleted), found.restored[i], nil
	}
	// What stays beside a restored snapshot is a plain retained content.
	isDone := func(c *Content) bool { return !isOnItsWayOut(c) && sameAs(c, found.restored) != nil }
	switch deleted := slices.DeleteFunc(slices.Clone(found.deleted), isDone); {
	case len(deleted) > 1:
		return nil, nil, ambiguous(req.Target, deleted)
	case len(deleted) == 1 && marksOf(deleted[0]).Stage == mark.Expired && mayBeDeleted(deleted[0]):
		return nil, nil, fmt.Errorf("%s cannot be restored: its time in the trash is over, and its deletion has begun", req.Target)
	case len(deleted) == 1:
		return deleted[0], sameAs(deleted[0], found.restored), nil
	case len(found.restored) > 0:
		return nil, found.restored[0], nil
	case len(found.live) > 0:
		return nil, nil, fmt.Errorf("%s is not deleted, so there is nothing to restore", req.Target)
	}
	return nil, nil, fmt.Errorf("%s is gone: no VolumeSnapshotContent has its snapshot. If the name or the namespace may be wrong, "+
		"`kubectl outrigger trash list -A` shows what the trash has", req.Target)
}

func (t Trash) plan(ctx context.Context, req Request) (*plan, error) {
	found, err := t.candidates(ctx, req.Target)
	if err != nil {
		return nil, err
	}
	p := &plan{}
	if p.old, p.made, err = found.choose(req); err != nil {
		return nil, err
	}
	ref := cmp.Or(p.made, p.old).Spec.VolumeSnapshotRef
	p.namespace, p.name = cmp.Or(req.Namespace, ref.Namespace), cmp.Or(req.Name, ref.Name)
	if p.made == nil {
		if p.made, err = t.newContent(ctx, p); err != nil {
			return nil, err
		}
	} else if ref.UID != "" && (p.namespace != ref.Namespace || p.name != ref.Name) {
		return nil, fmt.Errorf("%s is restored already, as volumesnapshot/%s in %s", req.Target, ref.Name, ref.Namespace)
	}
	return p, t.check(ctx, p)
}

// newContent gives two runs that race the same name.
func (t Trash) newContent(ctx context.Context, p *plan) (*Content, error) {
	ref := p.old.Spec.VolumeSnapshotRef
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", []string{p.old.Spec.Driver, handleOf(p.old), string(ref.UID), p.namespace, p.name}))
	c := mark.ImportOf(p.old, fmt.Sprintf("restored-%x", sum[:16]))
	c.Annotations[wellknown.AnnRestoredFrom] = ref.Namespace + "/" + ref.Name + "," + p.old.Name
	c.Spec.VolumeSnapshotRef = corev1.ObjectReference{Namespace: p.namespace, Name: p.name}
	if deletes(p.old) || isTrashed(p.old) {
		c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentDelete
	}
	// snapshot-controller binds no VolumeSnapshot whose class is gone.
	if name := ptr.Deref(c.Spec.VolumeSnapshotClassName, ""); name != "" {
		class, err := survey.Find(ctx, t.Client.VolumeSnapshotClasses().Get, name)
		if err != nil {
			return nil, err
		}
		if class == nil || class.Driver != c.Spec.Driver {
			c.Spec.VolumeSnapshotClassName = nil
		}
	}
	return c, nil
}

func (p *plan) newSnapshot() *snapshotv1.VolumeSnapshot {
	return &snapshotv1.VolumeSnapshot{
		ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.name},
		Spec: snapshotv1.VolumeSnapshotSpec{
			Source:                  snapshotv1.VolumeSnapshotSource{VolumeSnapshotContentName: &p.made.Name},
			VolumeSnapshotClassName: p.made.Spec.VolumeSnapshotClassName,
		},
	}
}

// checkName fails if a VolumeSnapshot that is not the restore's own has taken the name.
func (p *plan) checkName(taken *snapshotv1.VolumeSnapshot) error {
	if taken == nil || ptr.Deref(taken.Spec.Source.VolumeSnapshotContentName, "") == p.made.Name {
		return nil
	}
	return fmt.Errorf("another volumesnapshot/%s exists in %s; to restore the old one beside it: "+
		"kubectl outrigger restore volumesnapshotcontent/%s -n %[2]s --as %[1]s-restored", p.name, p.namespace, cmp.Or(p.old, p.made).Name)
}

// check has the API server try the creations, which shows a missing namespace, permission or quota.
func (t Trash) check(ctx context.Context, p *plan) error {
	taken, err := t.snapshot(ctx, p.namespace, p.name)
	if err != nil || taken != nil {
		return cmp.Or(err, p.checkName(taken))
	}
	dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	switch _, err = t.Client.VolumeSnapshots(p.namespace).Create(ctx, p.newSnapshot(), dryRun); {
	case apierrors.IsNotFound(err):
		return fmt.Errorf("namespace %s does not exist; create it, and run this again: kubectl create namespace %[1]s", p.namespace)
	case apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return fmt.Errorf("namespace %s is being deleted; create it again once it is gone, or use another: "+
			"kubectl outrigger restore volumesnapshotcontent/%s -n NAMESPACE", p.namespace, cmp.Or(p.old, p.made).Name)
	case err != nil && !apierrors.IsAlreadyExists(err):
		return fmt.Errorf("cannot create volumesnapshot/%s in %s: %w", p.name, p.namespace, err)
	case p.made.UID != "":
		return nil
	}
	if _, err = t.Client.VolumeSnapshotContents().Create(ctx, p.made, dryRun); err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("cannot create a VolumeSnapshotContent: %w", err)
	}
	return nil
}

// Targets returns the VolumeSnapshots that a namespace has in the trash or on their way there, and those whose restore is not finished.
func (t Trash) Targets(ctx context.Context, namespace string) (targets []Target, _ error) {
	all, err := t.all(ctx)
	for _, c := range all {
		ref := c.Spec.VolumeSnapshotRef
		target := Target{Namespace: ref.Namespace, Snapshot: ref.Name}
		isBoundForTrash := c.DeletionTimestamp != nil && deletes(c) && !mayBeDeleted(c) && statusOf(c).SnapshotHandle != nil
		if ref.Namespace == namespace && (isTrashed(c) || isBoundForTrash || isUnfinished(c)) && !slices.Contains(targets, target) {
			targets = append(targets, target)
		}
	}
	return targets, err
}
