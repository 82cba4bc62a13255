package snapshot

import (
	"context"
	"fmt"
	"path"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// checker finds what else needs a snapshot. It writes nothing.
type checker struct {
	env  *role.Env
	kind *kind
}

// others is what the other contents of a snapshot mean for its deletion, if none makes it wait.
type others struct {
	// heir, if set, is the content or the group that the snapshot is left to.
	heir       *content
	leftBehind []*content
}

// waitCurrent is for each kind whose contents can name c's snapshot.
func (ch *checker) waitCurrent(ctx context.Context, c *content, since time.Time) error {
	var err error
	if c.names.isGroup || ch.mayBeInGroup(c) {
		err = ch.kind.groups.store().WaitCurrent(ctx, since)
	}
	// Groups that cannot be listed hold up only groups and their members.
	if err == nil || !c.names.isGroup && !c.isMember() {
		err = ch.kind.singles.store().WaitCurrent(ctx, since)
	}
	return inuse.ExplainStale("snapshot", err)
}

// sharers returns the other contents with c's handle, and then those of its members.
func (ch *checker) sharers(c *content) []*content {
	target := c.target()
	found := slices.DeleteFunc(ch.kind.store().ByIndex(ofSnapshot(target.handle)), func(other *content) bool { return other.UID == c.UID })
	// An import may have only the bare name: until its lookup, or for ever if upstream made that.
	if name := path.Base(target.handle); name != target.handle {
		found = append(found, ch.kind.store().ByIndex(ofSnapshot(name))...)
	} else {
		found = append(found, ch.kind.store().ByIndex(ofBareName(name))...)
	}
	for _, member := range target.memberHandles() {
		found = append(found, ch.kind.singles.store().ByIndex(ofSnapshot(member))...)
	}
	return found
}

// mayBeInGroup is false for an ordinary snapshot, whose deletion thus depends on no cache of groups.
func (ch *checker) mayBeInGroup(c *content) bool {
	return !c.names.isGroup && ch.kind.groups != nil && (c.isMember() || !c.isDynamic())
}

// groupsOf returns this cluster's contents of the group that has c's snapshot.
func (ch *checker) groupsOf(c *content) []*content {
	if !ch.mayBeInGroup(c) {
		return nil
	}
	groups := ch.kind.groups.store()
	return slices.Concat(groups.ByIndex(ofMember(c.target().handle)), groups.ByIndex(ofSnapshot(c.groupHandle())))
}

// groupOf returns one of those, or nil. It prefers one that can delete the group.
func (ch *checker) groupOf(c *content) *content {
	found := ch.groupsOf(c)
	if len(found) == 0 {
		return nil
	}
	return found[max(slices.IndexFunc(found, (*content).canDelete), 0)]
}

// standings is what the caches say of every content that checkOthers goes by.
func (ch *checker) standings(c *content) map[types.UID]standing {
	all := map[types.UID]standing{}
	for _, other := range slices.Concat(ch.sharers(c), ch.groupsOf(c)) {
		all[other.UID] = standingOf(other)
	}
	return all
}

// checkOthers returns a wait if another content needs the snapshot, and none can take it over.
func (ch *checker) checkOthers(ctx context.Context, c *content) (found others, wait error) {
	if group := ch.groupOf(c); group != nil {
		return others{heir: group}, nil
	}
	for _, other := range ch.sharers(c) {
		its, err := ch.ownerOf(ctx, other)
		if err != nil {
			return others{}, err
		}
		if other.names == c.names && ch.kind.isBoundForTrash(ctx, other) {
			return others{heir: other}, nil
		}
		switch verdictOn(c, other, its) {
		case deletesLater:
			return others{heir: other}, nil
		case leftBehind:
			found.leftBehind = append(found.leftBehind, other)
		case retains, needs:
			wait = ch.waitFor(c, other, its)
		case noObstacle:
		}
	}
	return found, wait
}

func verdictOn(c, other *content, its owner) verdict {
	if other.names != c.names {
		return judgeMember(c, other, its)
	}
	return judge(other, its)
}

func (ch *checker) waitFor(c, other *content, its owner) error {
	what, why, until := "it", "and is in use", "that content or its "+other.names.kind+" is deleted"
	isMember := other.names != c.names
	if isMember {
		what = "its member " + other.target().handle
	}
	switch {
	case its == ownerRestoring:
		why, until = "and a claim is being restored from it", "that claim is bound or deleted"
	case isMember && keepsGroup(c, other, its):
		why, until = "with the policy Retain", "that content is deleted, or gets the policy Delete"
	case !other.deletes:
		why = "with the policy Retain"
	case !other.isBound():
		why, until = "and may be about to be bound", "that content is deleted"
	}
	wait := queue.Waitf("the snapshot is kept because content %s names %s too, %s", other.Name, what, why).
		WithHint("It waits until " + until + ". To keep it and let this content go, set this one's deletionPolicy to Retain").
		WakeOn(topicHandle(other.target().handle))
	now := verdictOn(c, other, its)
	if its != ownerUnknown && (verdictOn(c, other, ownerTerminating) != now || verdictOn(c, other, ownerAbsent) != now) {
		wait.Polls = []queue.Poll{ch.ownerChanged(other, its)}
	}
	return wait
}

// checkOwnerGone holds an import that was deleted by itself, and has being-deleted only as a copy.
func (ch *checker) checkOwnerGone(ctx context.Context, c *content) error {
	if c.isDynamic() || !c.isBound() {
		return nil
	}
	its, err := ch.ownerOf(ctx, c)
	if err != nil || c.isAbandoned(its) {
		return err
	}
	return heldForOwner(c).Poll(ch.ownerChanged(c, its))
}

// isOwnerless is false while a VolumeSnapshot of that name refers to the content, whatever its UID.
func (ch *checker) isOwnerless(ctx context.Context, c *content) (bool, error) {
	if c.names.isGroup {
		return false, nil
	}
	its, other, err := ch.readOwner(ctx, c)
	return its == ownerAbsent && (other == nil || other.Spec.Source.Content != c.Name && other.Status.Content != c.Name), err
}

// ownerGoes returns the poll for that, if the owner can be read.
func (ch *checker) ownerGoes(c *content) []queue.Poll {
	if c.names.isGroup {
		return nil
	}
	held := *c // a patch replaces c, and the poll outlives that
	return []queue.Poll{{Topic: "ownerless/" + string(c.UID), Ready: queue.Sparse(func(ctx context.Context) bool {
		isOwnerless, err := ch.isOwnerless(ctx, &held)
		return isOwnerless && err == nil
	})}}
}

// ownerOf makes no request for a content that was taken here and says that it is in use. Upstream's RBAC
// lets no sidecar read a VolumeGroupSnapshot.
func (ch *checker) ownerOf(ctx context.Context, c *content) (owner, error) {
	if c.isDynamic() && !c.has(c.names.beingDeleted) || c.names.isGroup {
		return ownerUnknown, nil
	}
	its, _, err := ch.readOwner(ctx, c)
	return its, err
}

// readOwner also returns the VolumeSnapshot of that name, if there is one.
func (ch *checker) readOwner(ctx context.Context, c *content) (owner, *cluster.Snapshot, error) {
	// The API server takes any text in a content's reference, and a request's path does not.
	if len(validation.IsDNS1123Label(c.snapshot.Namespace)) > 0 || len(validation.IsDNS1123Subdomain(c.snapshot.Name)) > 0 {
		return ownerAbsent, nil, nil
	}
	found, err := ch.env.Cluster.Snapshot(ctx, c.snapshot.Namespace, c.snapshot.Name)
	switch {
	case apierrors.IsForbidden(err):
		return ownerUnknown, nil, nil
	case apierrors.IsNotFound(err):
		return ownerAbsent, nil, nil
	case err != nil:
		return ownerUnknown, nil, fmt.Errorf("cannot read VolumeSnapshot %s: %w", c.describe(), err)
	case c.isBound() && found.UID != c.snapshot.UID:
		return ownerAbsent, found, nil
	case found.DeletionTimestamp != nil && slices.Contains(found.Finalizers, wellknown.FinalizerSnapshotSource):
		return ownerRestoring, found, nil
	case found.DeletionTimestamp != nil:
		return ownerTerminating, found, nil
	default:
		return ownerLive, found, nil
	}
}

func (ch *checker) ownerChanged(c *content, from owner) queue.Poll {
	return queue.Poll{Topic: fmt.Sprint("owner/", c.UID, "/", from), Ready: queue.Sparse(func(ctx context.Context) bool {
		now, err := ch.ownerOf(ctx, c)
		return err == nil && now != from
	})}
}

// A restore that is in doubt is replayed, and needs its snapshot for that. snapshot-controller ignores the
// provisioner's finalizer, so the snapshotter has to wait.

// awaitRestores asks this process's provisioner.
func (ch *checker) awaitRestores(ctx context.Context, target snapshot, since time.Time) error {
	handles := target.memberHandles()
	if len(handles) == 0 {
		handles = []string{target.handle}
	}
	for _, handle := range handles {
		use, err := ch.env.InUse.Snapshots.Confirm(ctx, handle, since)
		if err != nil {
			return err
		}
		if use != nil {
			return use.Wait(handle, queue.Waitf("the snapshot is kept because %s", use.Because).
				WithHint("It is deleted as soon as "+use.Until))
		}
	}
	return nil
}

// awaitRestoresElsewhere goes by the finalizer that a provisioner in another process keeps on a VolumeSnapshot while a restore
// from it is in doubt. Only a content leads to that object, so one waits even if it leaves its snapshot to another.
func (ch *checker) awaitRestoresElsewhere(ctx context.Context, c *content) error {
	if ch.env.Host.Runs(wellknown.RoleProvisioner) {
		return nil
	}
	for _, each := range append(ch.sharers(c), c) {
		isLive := each.UID != c.UID && each.names == c.names && !each.has(each.names.beingDeleted)
		if each.names.isGroup || isLive {
			continue
		}
		restored, err := ch.isBeingRestored(ctx, each)
		if err != nil {
			return err
		}
		if restored {
			return ch.waitForFinalizer(each)
		}
	}
	return nil
}

func (ch *checker) isBeingRestored(ctx context.Context, c *content) (bool, error) {
	its, found, err := ch.readOwner(ctx, c)
	return found != nil && its != ownerAbsent && slices.Contains(found.Finalizers, wellknown.FinalizerSnapshotSource), err
}

func (ch *checker) waitForFinalizer(c *content) error {
	ended := func(ctx context.Context) bool {
		restored, err := ch.isBeingRestored(ctx, c)
		return !restored && err == nil
	}
	return queue.Waitf("the snapshot is kept because a volume restored from VolumeSnapshot %s may be unfinished", c.describe()).
		WithHint("It is deleted as soon as the provisioner removes the finalizer " + wellknown.FinalizerSnapshotSource +
			" from that object. If no provisioner runs any more, remove it yourself").
		Poll(queue.Poll{Topic: "restores/" + string(c.UID), Ready: queue.Sparse(ended)})
}
