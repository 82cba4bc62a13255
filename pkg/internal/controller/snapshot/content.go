package snapshot

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// content is a VolumeSnapshotContent or a VolumeGroupSnapshotContent, in the terms that they share.
type content struct {
	metav1.ObjectMeta
	names *names
	// snapshot is its VolumeSnapshot or VolumeGroupSnapshot.
	snapshot corev1.ObjectReference
	class    string
	// deletes is the policy Delete.
	deletes bool
	// volumes are the handles to take a snapshot of. A pre-provisioned content has none.
	volumes []string
	// given is the snapshot that a pre-provisioned content names, and stored is what its status says.
	given, stored snapshot
	// statusHasGroup is false if the stored group is only in wellknown.AnnSnapshotMemberOf.
	statusHasGroup bool
	// failure is the message in its status.
	failure string
}

// snapshot is what is known of one in the backend. The handle is empty if nothing is.
type snapshot struct {
	handle  string
	ready   bool
	created time.Time
	size    int64
	// group is the handle of the group that it is a member of, and volume that of its source.
	group, volume string
	// place is where the driver says that it can be restored. No status has it.
	place topology.Place
	// members are those of a group.
	members []snapshot
}

func (s snapshot) memberHandles() (handles []string) {
	for _, member := range s.members {
		handles = append(handles, member.handle)
	}
	return handles
}

// names are the words that differ between the two kinds.
type names struct {
	// kind is that of the object that a user makes, and word the same in lower case.
	kind, word string
	isGroup    bool
	// reasonPrefix starts the reasons of its events.
	reasonPrefix                string
	finalizer                   string
	beingCreated, beingDeleted  string
	secretName, secretNamespace string
	// These are the stems of the class's keys for the Secret of a create, and of a lookup.
	createSecret, lookupSecret string
}

// request is what is stored in wellknown.AnnSnapshotRequest. The volumes are not, since a content's source cannot change.
type request struct {
	// UID is the content's, so that a copy of the annotation counts for nothing.
	UID        types.UID         `json:"uid"`
	Name       string            `json:"name"`
	Parameters map[string]string `json:"parameters,omitempty"`
	// Earlier is the request that a corrected class replaced, which may have made a snapshot of the same name.
	Earlier *request `json:"earlier,omitempty"`
	// Unanswered says that a call for this name got no answer.
	Unanswered bool `json:"unanswered,omitempty"`
	// UnwantedSince is when a replay first failed after the snapshot was deleted.
	UnwantedSince time.Time `json:"unwantedSince,omitzero"`
}

// frozen returns the stored request, or nil.
func (c *content) frozen() *request {
	r := &request{}
	if json.Unmarshal([]byte(c.Annotations[wellknown.AnnSnapshotRequest]), r) != nil || r.UID != c.UID || r.Name == "" {
		return nil
	}
	return r
}

func (c *content) has(annotation string) bool { return metav1.HasAnnotation(c.ObjectMeta, annotation) }

func (c *content) isDynamic() bool    { return len(c.volumes) > 0 }
func (c *content) hasFinalizer() bool { return slices.Contains(c.Finalizers, c.names.finalizer) }
func (c *content) isBound() bool      { return c.snapshot.UID != "" }

// hasOwn ignores an annotation that was copied from another content.
func (c *content) hasOwn(annotation string) bool { return c.Annotations[annotation] == string(c.UID) }

// copyMark is the value of wellknown.AnnImportChecked for an import that came with being-deleted.
func (c *content) copyMark() string { return string(c.UID) + "/copy" }

// groupHandle is that of the group which it says that it is a member of, if any.
func (c *content) groupHandle() string {
	return cmp.Or(c.stored.group, c.Annotations[wellknown.AnnSnapshotGroupHandle])
}

// isMember says that its snapshot was taken with a group. This cluster may not have that group.
func (c *content) isMember() bool {
	return c.stored.group != "" || c.has(wellknown.AnnSnapshotGroupHandle)
}

// hiddenGroup is the handle in wellknown.AnnSnapshotMemberOf, or "".
func (c *content) hiddenGroup() string {
	if handle, isOwn := strings.CutPrefix(c.Annotations[wellknown.AnnSnapshotMemberOf], string(c.UID)+"/"); isOwn {
		return handle
	}
	return ""
}

// isHeld says that it was deleted before its VolumeSnapshot was.
func (c *content) isHeld() bool { return c.DeletionTimestamp != nil && !c.isDue() && c.hasFinalizer() }

// clockSkew is how far the backend's clock may be behind the API server's.
const clockSkew = time.Minute

// mayBeCopy says that another cluster may have bound it. Its VolumeSnapshot can then live there.
func (c *content) mayBeCopy() bool {
	wasBoundByHand := c.isBound() && strings.Contains(c.Annotations[corev1.LastAppliedConfigAnnotation], string(c.snapshot.UID))
	wasTakenBefore := c.isDynamic() && !c.stored.created.IsZero() && c.CreationTimestamp.Sub(c.stored.created) > clockSkew
	return cluster.IsRestored(c) || wasBoundByHand || wasTakenBefore
}

// isDue says that it has been deleted: after its VolumeSnapshot, or before it had one.
func (c *content) isDue() bool {
	neverBound := !c.isDynamic() && !c.isBound()
	return c.DeletionTimestamp != nil && (c.has(c.names.beingDeleted) || neverBound)
}

// isUnwanted says that no snapshot is to be taken for it any more. Once there is a handle, being-deleted
// means nothing without a deletion timestamp: it stays on a retained content, and on each copy of that.
func (c *content) isUnwanted() bool {
	return c.isDue() || c.has(c.names.beingDeleted) && c.target().handle == ""
}

// isMarked says that a call may have been made. The label outlasts snapshot-controller's
// writes, which can erase annotations. Upstream leaves the annotation alone.
func (c *content) isMarked() bool {
	if uid, labelled := c.Labels[wellknown.LabelInDoubt]; labelled {
		return uid == string(c.UID)
	}
	return c.has(c.names.beingCreated)
}

func (c *content) hasMarks() bool {
	_, labelled := c.Labels[wellknown.LabelInDoubt]
	return labelled || c.has(c.names.beingCreated)
}

// mayBeCalledFor says that a create may be under way for it. A poll is one too.
func (c *content) mayBeCalledFor() bool {
	isPolled := c.stored.handle != "" && !c.stored.ready && !c.isMember()
	return c.isDynamic() && (c.isMarked() || isPolled)
}

// isInDoubt says that the backend may hold a snapshot which the status does not name.
func (c *content) isInDoubt() bool { return c.isDynamic() && c.stored.handle == "" && c.isMarked() }

// target is the snapshot that it stands for, as far as that is known.
func (c *content) target() snapshot {
	target := c.stored
	if target.handle == "" {
		return c.given
	}
	if len(target.members) == 0 {
		target.members = c.given.members
	}
	return target
}

// isSnapshot reports whether a handle from the driver is that of its snapshot. An import may give only a bare name. Its
// status then gets the whole handle, which is the one that other contents have.
func (c *content) isSnapshot(handle string) bool {
	return handle == c.target().handle || c.stored.handle == "" && strings.HasSuffix(handle, "/"+c.given.handle)
}

// secret is the one for creating and deleting. One of its two annotations alone means none.
func (c *content) secret() *corev1.SecretReference {
	ref := &corev1.SecretReference{Name: c.Annotations[c.names.secretName], Namespace: c.Annotations[c.names.secretNamespace]}
	if ref.Name == "" || ref.Namespace == "" {
		return nil
	}
	return ref
}

func (c *content) trash() mark.Snapshot { return mark.OfSnapshot(&c.ObjectMeta, c.snapshot.UID) }

// isSetAside says that it keeps its snapshot in the trash, or was kept from there. A content that is due hands it to a copy first.
func (c *content) isSetAside() bool {
	stage, staysOrHandsOver := c.trash().Stage, c.DeletionTimestamp == nil || c.canDelete()
	return staysOrHandsOver && (stage == mark.Trashed || stage == mark.Kept && !c.deletes)
}

func (c *content) describe() string { return c.snapshot.Namespace + "/" + c.snapshot.Name }
