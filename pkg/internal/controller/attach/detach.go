package attach

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// detach unpublishes a deleted attachment, attached or not, and only then lets it go.
func (c *controller) detach(ctx context.Context, va *storagev1.VolumeAttachment) error {
	if c.vanished(va.UID) {
		return c.detachVanished(ctx, va)
	}
	if c.Driver.Capabilities.Publish && !c.sharedWithTwin(va) {
		if !c.recorded.Get(va.UID) {
			// Another process began it, and may have ended it too and attached a namesake.
			live, err := c.Cluster.Client.StorageV1().VolumeAttachments().Get(ctx, va.Name, metav1.GetOptions{})
			if err != nil || live.UID != va.UID || !c.needsDetach(live) {
				return cluster.IgnoreNotFound(err)
			}
			if !live.Status.Attached {
				c.latePublish.Extend(c.pair(va), c.started.Add(c.LateCallWait))
			}
		}
		if err := c.unpublish(ctx, va); err != nil {
			return err
		}
	}
	c.ledger.close(va.UID)

	// The finalizer first: an attachment that still had it and said "not attached"
	// would look like a publish in doubt, and be unpublished again.
	patched, err := c.Cluster.PatchAttachment(ctx, va, cluster.Metadata{RemoveFinalizers: []string{c.finalizer}})
	if err == nil && len(patched.Finalizers) > 0 {
		err = c.Cluster.SetAttachmentStatus(ctx, va, storagev1.VolumeAttachmentStatus{})
	}
	if cluster.IgnoreNotFound(err) != nil {
		return c.unlessChanged(ctx, va, err)
	}
	c.succeeded(ctx, detaching, va, va.Status.DetachError != nil)
	return nil
}

// sharedWithTwin reports whether another attachment needs the same volume on the same node.
func (c *controller) sharedWithTwin(va *storagev1.VolumeAttachment) bool {
	nodeID := va.Annotations[wellknown.AnnNodeID]
	return slices.ContainsFunc(c.Cluster.AttachmentsOf(c.Cluster.AttachmentHandle(va)), func(other *storagev1.VolumeAttachment) bool {
		// A record can be older than a node's name. The driver knows a node by its ID alone.
		sameNode := other.Annotations[wellknown.AnnNodeID] == nodeID && (other.Spec.NodeName == va.Spec.NodeName || c.vanished(va.UID))
		return other.UID != va.UID && sameNode && other.DeletionTimestamp == nil && slices.Contains(other.Finalizers, c.finalizer)
	})
}

// target is what an unpublish names.
type target struct {
	handle, nodeID string
	secret         *corev1.SecretReference
	migrated       bool
}

// targetOf goes by what was recorded at attach time, and then by the live objects.
func (c *controller) targetOf(ctx context.Context, va *storagev1.VolumeAttachment) (t target, err error) {
	t.handle, t.nodeID = va.Annotations[wellknown.AnnVolumeHandle], va.Annotations[wellknown.AnnNodeID]
	if namespace, name, found := strings.Cut(va.Annotations[wellknown.AnnPublishSecret], "/"); found {
		t.secret = &corev1.SecretReference{Namespace: namespace, Name: name}
	}
	if pv := c.volumeOf(va); pv != nil {
		t.migrated = pv.Spec.CSI == nil
	}
	if t.handle == "" {
		v, err := c.resolve(ctx, va)
		if err != nil {
			return t, err
		}
		t.handle, t.secret = v.spec.CSI.VolumeHandle, v.spec.CSI.ControllerPublishSecretRef
	}
	if t.nodeID == "" {
		t.nodeID, err = c.nodeID(ctx, va.Spec.NodeName)
	}
	return t, err
}

// unpublish returns nil once the volume is off the recorded node and no earlier publish can still land.
func (c *controller) unpublish(ctx context.Context, va *storagev1.VolumeAttachment) error {
	t, err := c.targetOf(ctx, va)
	if err != nil {
		return err
	}
	pair := c.pair(va)
	late := c.latePublish.Left(pair)
	// With a publish in doubt: once now, to free the volume, and once more after the wait.
	if late == 0 || !c.unpublished.Get(va.UID) {
		secrets, err := report.Secret(ctx, c.Cluster.Secrets, t.secret)
		if err != nil {
			return err
		}
		release, err := c.Driver.Slot(ctx, driver.OpUnpublish, c.tenant(va))
		if err != nil {
			return err
		}
		defer release()
		if err := c.checkUnmounted(ctx, va, t.handle); err != nil {
			return err
		}
		err = c.Driver.Unpublish(ctx, t.handle, t.nodeID, secrets, t.migrated)
		if driver.OutcomeOf(err) == driver.InDoubt {
			c.lateUnpublish.Extend(pair, time.Now().Add(c.LateCallWait))
		}
		// A vanished attachment has no finalizer that an administrator could remove after a NotFound.
		if err != nil && (driver.CodeOf(err) != codes.NotFound || !c.vanished(va.UID)) {
			return unpublishProblem(va, err).Poll(c.Cluster.Secrets.Changed(t.secret, secrets)...)
		}
	}
	if late > 0 {
		c.unpublished.Set(va.UID, true)
		return report.Waitf("an attach went unanswered and could still land, so the volume is detached once more after --late-call-wait").After(c.latePublish.Left(pair))
	}
	c.unpublished.Delete(va.UID)
	return nil
}

// checkUnmounted holds a detach while a healthy node has the volume mounted.
func (c *controller) checkUnmounted(ctx context.Context, va *storagev1.VolumeAttachment, handle string) error {
	name := va.Spec.NodeName
	if c.Cluster.Nodes == nil || !c.mounted(ctx, name, handle, c.detaching.Due(c.keyOf(va))) {
		return nil
	}
	return report.Waitf("the node is Ready and still has the volume mounted").On(topicMounts(name)).
		Hint("It is detached once it is unmounted: stop the pod that uses it, or if the machine is off, taint the node %s", corev1.TaintNodeOutOfService)
}

// mounted goes by the node as it is at or after since. In a small cluster a burst of
// detaches shares one proof that the cache is current; otherwise each reads its node.
func (c *controller) mounted(ctx context.Context, name, handle string, since time.Time) bool {
	briefly, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if !c.Cluster.Nodes.Few() || c.Cluster.Nodes.Fresh(briefly, since) != nil {
		live, err := c.Cluster.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if cluster.IgnoreNotFound(err) == nil {
			return err == nil && slices.Contains(c.Cluster.Scope.Mounted(live), handle)
		}
	}
	cached := c.Cluster.Nodes.Get(name)
	return cached != nil && slices.Contains(cached.Status.VolumesInUse, corev1.UniqueVolumeName(handle))
}
