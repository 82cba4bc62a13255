package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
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
	// A node that reports no UUID counts as replaced.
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

// reasonFor tells a driver what has become of a volume's mounts on a node, which may be nil. A node that
// is gone or not Ready may still run, so nothing is said of it unless it was last seen with the volume.
func reasonFor(scope cluster.Scope, node *corev1.Node, handle string) csi.ControllerUnpublishVolumeRequest_Reason {
	switch {
	case node == nil:
		return csi.ControllerUnpublishVolumeRequest_UNKNOWN
	case cluster.IsOutOfService(node):
		return csi.ControllerUnpublishVolumeRequest_NODE_OUT_OF_SERVICE
	case slices.Contains(scope.Mounted(node), handle), !cluster.IsReady(node) && scope.ListsInUse(node, handle):
		return csi.ControllerUnpublishVolumeRequest_NODE_CLEANUP_TIMEOUT
	case cluster.IsReady(node) && !scope.ListsInUse(node, handle):
		return csi.ControllerUnpublishVolumeRequest_NODE_CLEANUP_SUCCEEDED
	}
	return csi.ControllerUnpublishVolumeRequest_UNKNOWN
}

// checkUnmounted reports whether to unpublish now, and fills in the reason. If not, its error is what to wait for,
// or nil if no call is needed.
func (s *detacher) checkUnmounted(ctx context.Context, d *detachment) (proceed bool, err error) {
	va := d.va
	inUse, node := s.inUse(ctx, *d)
	machine := va.Annotations[wellknown.AnnMachine]
	u := usage{
		inUse:       inUse,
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
		return false, explainUnmountWait(*d)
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
	// Otherwise the node's status may be that of another machine.
	hasSameID := cachedNodeID(s.cluster, va.Spec.NodeName) == d.nodeID
	if hasSameID && (machine == "" || node != nil && node.Status.NodeInfo.SystemUUID == machine) {
		d.reason = reasonFor(s.cluster.Scope, node, d.handle)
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
		hint = fmt.Sprintf("%s. This can corrupt the data of a mounted volume: the annotation %s=true on the attachment detaches it now",
			hint, wellknown.AnnForceDetach)
	}
	return queue.Wait(errors.New(cause)).WithHint(hint).WithCause(wellknown.CauseUnmount).WakeOn(topicMounts(d.va.Spec.NodeName))
}

// shareable reports whether an attachment's volume may be on several nodes at once.
func shareable(c *cluster.Cluster, va *storagev1.VolumeAttachment) bool {
	spec := specOf(c, va)
	return spec != nil && (slices.Contains(spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(spec.AccessModes, corev1.ReadOnlyMany))
}

// inUse also returns the node, if it is known to be current.
func (s *detacher) inUse(ctx context.Context, d detachment) (bool, *corev1.Node) {
	c, name := s.cluster, d.va.Spec.NodeName
	asked := d.va.DeletionTimestamp != nil || !d.va.Status.Attached
	if c.Nodes == nil {
		return !asked, nil
	}
	if asked {
		node, isCurrent := s.nodeSince(ctx, name, d.due)
		// Kubernetes takes a volume off volumesAttached before it detaches, also when it forces that. So its own detaches never wait.
		mounted := node != nil && slices.Contains(c.Scope.Mounted(node), d.handle)
		if !isCurrent {
			return mounted, nil
		}
		return mounted, node
	}
	// Nobody asked for this detach. So a node that is not Ready, or cannot be read, counts as using the volume.
	live, err := c.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return true, nil
	}
	return c.Scope.InUse(live, d.handle), live
}

// nodeReadRate is how many detaches a second read their own node, which is quicker than any proof that the cache is current.
const nodeReadRate = 5

// nodeSince returns a node as it is at or after since, or nil if there is none. Failing that, it returns what the cache has.
// In a small cluster a burst of detaches shares one proof that the cache is current.
func (s *detacher) nodeSince(ctx context.Context, name string, since time.Time) (node *corev1.Node, isCurrent bool) {
	c := s.cluster
	isProved := func() bool {
		briefly, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		return c.Nodes.IsSmall() && c.Nodes.WaitCurrent(briefly, since) == nil
	}
	isAlone := s.nodeReads.TryAccept()
	if !isAlone && isProved() {
		return c.Nodes.Get(name), true
	}
	live, err := c.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	switch {
	case err == nil:
		return live, true
	case apierrors.IsNotFound(err):
		return nil, true
	}
	isCurrent = isAlone && isProved()
	return c.Nodes.Get(name), isCurrent
}
