package snapshottrash

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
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
	// isBeingDeleted says that the deletion of some content of the snapshot is due.
	isBeingDeleted bool
}

// anySnapshot returns nil for one that does not exist. A content's reference can hold any text.
func (t Trash) anySnapshot(ctx context.Context, namespace, name string) (*snapshotv1.VolumeSnapshot, error) {
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return nil, nil
	}
	return survey.Find(ctx, t.Client.VolumeSnapshots(namespace).Get, name)
}

// snapshot also returns nil for one that is being deleted.
func (t Trash) snapshot(ctx context.Context, namespace, name string) (*snapshotv1.VolumeSnapshot, error) {
	found, err := t.anySnapshot(ctx, namespace, name)
	if found == nil || found.DeletionTimestamp != nil {
		return nil, err
	}
	return found, nil
}

// concerned returns the contents that a target means or was restored as, and those that their unfinished restores replace.
func (t Target) concerned(all []*Content) []*Content {
	isNamed := func(c *Content) bool { return t.means(c) || t.wasRestoredAs(c) }
	unfinished := slices.DeleteFunc(slices.Clone(all), func(c *Content) bool { return !isNamed(c) || !isUnfinished(c) })
	return slices.DeleteFunc(slices.Clone(all), func(c *Content) bool { return !isNamed(c) && replacementOf(c, unfinished) == nil })
}

// candidates sorts the contents that concern a target. Deleted has one for each snapshot.
type candidates struct{ deleted, restored, live []*Content }

func (t Trash) candidates(ctx context.Context, target Target, all []*Content) (found candidates, _ error) {
	for _, c := range target.concerned(all) {
		ref := c.Spec.VolumeSnapshotRef
		its, err := t.snapshot(ctx, ref.Namespace, ref.Name)
		if err != nil {
			return found, err
		}
		isLive := its != nil && its.UID == ref.UID
		isMarked := marksOf(c).Stage != mark.Unmarked
		awaitsBinding := ref.UID == "" && !isMarked && c.DeletionTimestamp == nil
		switch {
		case isUnfinished(c), isLive && target.wasRestoredAs(c):
			found.restored = append(found.restored, c)
		case isLive, awaitsBinding:
			found.live = append(found.live, c)
		case statusOf(c).SnapshotHandle != nil, isMarked: // a copy may have its handle only in its spec
			found.addDeleted(c)
		}
	}
	return found, nil
}

// addDeleted prefers a content in the trash to others of the same snapshot, and then one with a status.
func (found *candidates) addDeleted(c *Content) {
	i := slices.IndexFunc(found.deleted, func(other *Content) bool { return isSameSnapshot(c, other) })
	if i < 0 {
		found.deleted = append(found.deleted, c)
	} else if other := found.deleted[i]; isTrashed(c) && !isTrashed(other) || statusOf(other).SnapshotHandle == nil {
		found.deleted[i] = c
	}
}

// replacementOf returns the one of the restored contents that was made in place of an old one, or nil.
func replacementOf(old *Content, restored []*Content) *Content {
	if i := slices.IndexFunc(restored, func(c *Content) bool { return originOf(c).is(old) }); i >= 0 {
		return restored[i]
	}
	return nil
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
	case len(deleted) == 1:
		return deleted[0], replacementOf(deleted[0], found.restored), nil
	case len(found.restored) > 0:
		return nil, found.restored[0], nil
	case len(found.live) > 0:
		return nil, nil, fmt.Errorf("%s is not deleted, so there is nothing to restore", req.Target)
	}
	return nil, nil, fmt.Errorf("%s is gone: no VolumeSnapshotContent has its snapshot. If the name or the namespace may be wrong, "+
		"`kubectl outrigger trash list -A` shows what the trash has", req.Target)
}

func (t Trash) plan(ctx context.Context, req Request) (*plan, error) {
	all, err := t.all(ctx)
	if err != nil {
		return nil, err
	}
	found, err := t.candidates(ctx, req.Target, all)
	if err != nil {
		return nil, err
	}
	p := &plan{}
	if p.old, p.made, err = found.choose(req); err != nil {
		return nil, err
	}
	if p.old != nil {
		if err := t.checkNotInGroup(ctx, p.old); err != nil {
			return nil, err
		}
		p.isBeingDeleted = slices.ContainsFunc(all, func(c *Content) bool { return isSameSnapshot(c, p.old) && mayBeDeleted(c) })
	}
	ref := cmp.Or(p.made, p.old).Spec.VolumeSnapshotRef
	if p.made == nil && req.Target.Content == "" {
		ref.Namespace, ref.Name = req.Target.Namespace, req.Target.Snapshot
	}
	p.namespace, p.name = cmp.Or(req.Namespace, ref.Namespace), cmp.Or(req.Name, ref.Name)
	if p.made == nil {
		if p.made, err = t.newContent(ctx, p, all); err != nil {
			return nil, err
		}
	} else if ref.UID != "" && (p.namespace != ref.Namespace || p.name != ref.Name) {
		return nil, fmt.Errorf("%s is restored already, as volumesnapshot/%s in %s", req.Target, ref.Name, ref.Namespace)
	}
	return p, t.check(ctx, p)
}

// checkNotInGroup fails for a member whose deletion snapshot-controller refuses. Its group still needs the content.
func (t Trash) checkNotInGroup(ctx context.Context, old *Content) error {
	ref := old.Spec.VolumeSnapshotRef
	its, err := t.anySnapshot(ctx, ref.Namespace, ref.Name)
	if its == nil || its.UID != ref.UID || its.Status == nil || its.Status.VolumeGroupSnapshotName == nil || old.DeletionTimestamp != nil {
		return err
	}
	return fmt.Errorf("volumesnapshot/%s in %s cannot be restored: it is a member of volumegroupsnapshot/%s, "+
		"and stays Terminating, with its data, until that is deleted", ref.Name, ref.Namespace, *its.Status.VolumeGroupSnapshotName)
}

// freeName is the same for two runs that race. It passes over what earlier restores have left.
func (p *plan) freeName(all []*Content) string {
	for try := 0; ; try++ {
		key := []string{p.old.Spec.Driver, handleOf(p.old), string(p.old.Spec.VolumeSnapshotRef.UID), p.namespace, p.name}
		sum := sha256.Sum256(fmt.Appendf(nil, "%q %d", key, try))
		name := fmt.Sprintf("restored-%x", sum[:16])
		if !slices.ContainsFunc(all, func(c *Content) bool { return c.Name == name }) {
			return name
		}
	}
}

func (t Trash) newContent(ctx context.Context, p *plan, all []*Content) (*Content, error) {
	ref, status := p.old.Spec.VolumeSnapshotRef, statusOf(p.old)
	c := mark.ImportOf(p.old, p.freeName(all))
	from := origin{
		Snapshot: ref.Namespace + "/" + ref.Name, Content: p.old.Name, UID: p.old.UID, For: destination(c.Name, p.namespace, p.name),
		Doubt: unconfirmed, WasNeverReady: status.SnapshotHandle != nil && !ptr.Deref(status.ReadyToUse, false),
	}
	if p.isBeingDeleted {
		from.Doubt = deletionBegun
	}
	c.Annotations[wellknown.AnnRestoredFrom] = from.String()
	// snapshot-controller adds it only to a bound content. Without it, one that is deleted before that would leak its snapshot.
	c.Finalizers = []string{wellknown.FinalizerSnapshotContent}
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
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.name}}
	snapshot.Spec.Source.VolumeSnapshotContentName = &p.made.Name
	// One that has to wait for a lookup would never become ready if its class were deleted meanwhile.
	if ptr.Deref(statusOf(p.made).ReadyToUse, false) {
		snapshot.Spec.VolumeSnapshotClassName = p.made.Spec.VolumeSnapshotClassName
	}
	return snapshot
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
		state := stateOf(c)
		if ref.Namespace == namespace && state != "" && state != Deleting && !slices.Contains(targets, target) {
			targets = append(targets, target)
		}
	}
	return targets, err
}
