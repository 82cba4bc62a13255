package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// usage is all that decides whether a volume may be unpublished now.
type usage struct {
	// inUse: the node says so. That is what its pods want, which need not be mounted.
	inUse bool
	// forced: the attachment has the force-detach annotation.
	forced bool
	// deleted: the attachment is. Otherwise it is about to be published anew.
	deleted bool
	// otherID: the node has another ID now than the one that the volume was published to.
	otherID bool
	// sameMachine: the node has the system UUID that it had then, so another ID is only another name.
	sameMachine bool
	// unlisted: the backend's latest lists lack the publication.
	unlisted bool
	// shared: the volume can be on several nodes at once.
	shared bool
}

type verdict int

const (
	unpublishNow verdict = iota
	awaitUnmount
	// leavePublished goes on to publish to the node's new ID, without a call for its old one.
	leavePublished
)

func (u usage) verdict() verdict {
	switch {
	case !u.inUse || u.forced:
		return unpublishNow
	case u.deleted && u.otherID && !u.sameMachine:
		return unpublishNow
	case u.deleted:
		return awaitUnmount
	case u.otherID && (u.unlisted || u.shared):
		// The new ID may be the same machine and the list may be wrong. Then an unpublish
		// would take the disk from a running pod, and otherwise the publish needs none.
		return leavePublished
	}
	return awaitUnmount
}

func isForced(va *storagev1.VolumeAttachment) bool {
	return va.Annotations[wellknown.AnnForceDetach] == "true"
}

// checkUnmounted reports whether to unpublish now. If not, its error is what to wait for, or nil if no call is needed.
func (s *detacher) checkUnmounted(ctx context.Context, d detachment) (proceed bool, err error) {
	va := d.va
	machine := va.Annotations[wellknown.AnnMachine]
	u := usage{
		inUse:       s.inUse(ctx, d),
		forced:      isForced(va),
		deleted:     va.DeletionTimestamp != nil,
		otherID:     nodeHasOtherID(s.cluster, va, d.publication),
		sameMachine: machine != "" && machine == machineOf(s.cluster, va.Spec.NodeName),
		unlisted:    s.progress.of(va).absence.goneFromOldID(),
		shared:      shareable(s.cluster, va),
	}
	verdict := u.verdict()
	if verdict == awaitUnmount {
		s.progress.update(va.UID, func(known *state) {
			known.unmountWaitSince = cmp.Or(known.unmountWaitSince, time.Now())
			if va.DeletionTimestamp != nil {
				known.unmountWaitSince = va.DeletionTimestamp.Time // which a change of leader does not reset
			}
		})
		return false, explainUnmountWait(d)
	}
	s.endUnmountWait(va)
	logger := klog.FromContext(ctx).WithValues("attachment", va.Name, "handle", d.handle)
	if verdict == leavePublished {
		logger.Info("Not detaching from the node's old ID", "nodeID", d.nodeID)
		return false, nil
	}
	if u.inUse && u.forced {
		logger.Info("Detaching by force", "node", va.Spec.NodeName)
	}
	return true, nil
}

func (s *detacher) endUnmountWait(va *storagev1.VolumeAttachment) {
	s.progress.update(va.UID, func(known *state) { known.unmountWaitSince = time.Time{} })
}

func explainUnmountWait(d detachment) error {
	cause := "the node is Ready and still has the volume mounted"
	hint := "Stop the pod that uses it, or if the machine is off, taint the node " + corev1.TaintNodeOutOfService
	if d.va.DeletionTimestamp == nil {
		cause = "the node may still have it mounted"
		hint = "Stop the pod that uses it, or if the machine was replaced, delete the attachment"
	}
	if !d.standIn {
		cause = fmt.Sprintf("%s, so VolumeAttachment %s waits", cause, d.va.Name)
		hint = fmt.Sprintf("%s. The annotation %s=true on the attachment detaches it now, which can corrupt the data of a mounted volume",
			hint, wellknown.AnnForceDetach)
	}
	return queue.Wait(errors.New(cause)).WithHint(hint).WithCause(wellknown.CauseUnmount).WakeOn(topicMounts(d.va.Spec.NodeName))
}

// shareable reports whether an attachment's volume may be on several nodes at once.
func shareable(c *cluster.Cluster, va *storagev1.VolumeAttachment) bool {
	spec := specOf(c, va)
	return spec != nil && (slices.Contains(spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(spec.AccessModes, corev1.ReadOnlyMany))
}

func (s *detacher) inUse(ctx context.Context, d detachment) bool {
	c, node := s.cluster, d.va.Spec.NodeName
	if asked := d.va.DeletionTimestamp != nil || !d.va.Status.Attached; asked {
		return c.Nodes != nil && s.mounted(ctx, node, d.handle, d.due)
	}
	// Nobody asked for this detach. So a node that is not Ready, or cannot be read, counts as using the volume.
	if c.Nodes == nil {
		return true
	}
	live, err := c.Client.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{})
	return err != nil || c.Scope.InUse(live, d.handle)
}

// nodeReadRate is how many detaches a second read their own node, which is quicker than any proof that the cache is current.
const nodeReadRate = 5

// mounted goes by the node as it is at or after since. In a small cluster a burst of detaches shares one such proof.
func (s *detacher) mounted(ctx context.Context, name, handle string, since time.Time) bool {
	c := s.cluster
	isProved := func() bool {
		briefly, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		return c.Nodes.IsSmall() && c.Nodes.WaitCurrent(briefly, since) == nil
	}
	if isAlone := s.nodeReads.TryAccept(); isAlone || !isProved() {
		live, err := c.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if cluster.IgnoreNotFound(err) == nil {
			return err == nil && slices.Contains(c.Scope.Mounted(live), handle)
		}
		if isAlone {
			isProved() // the cache is all that is left to go by
		}
	}
	cached := c.Nodes.Get(name)
	return cached != nil && slices.Contains(cached.Status.VolumesInUse, corev1.UniqueVolumeName(handle))
}
