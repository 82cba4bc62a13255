package attach

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

var (
	// errNoVolume is the cause when an attachment's PV is gone.
	errNoVolume = errors.New("does not exist")
	// errUnregistered is the cause when a node has no ID.
	errUnregistered = errors.New("its CSINode has no entry for it")
)

// volume is what an attachment is about.
type volume struct {
	// spec has a CSI source. pv is nil for an inline volume.
	spec     *corev1.PersistentVolumeSpec
	pv       *corev1.PersistentVolume
	migrated bool
}

func resolve(ctx context.Context, c *cluster.Cluster, va *storagev1.VolumeAttachment) (volume, error) {
	name, inline := va.Spec.Source.PersistentVolumeName, va.Spec.Source.InlineVolumeSpec
	switch {
	case name == nil && inline != nil && inline.CSI != nil:
		return volume{spec: inline}, nil
	case name == nil || inline != nil:
		cause := errors.New("the attachment must have either a persistentVolumeName or an inlineVolumeSpec with a CSI source")
		return volume{}, queue.Retry(cause).WithHint("Delete it")
	}
	pv, err := readVolume(ctx, c, *name)
	if err != nil {
		return volume{}, err
	}
	spec, migrated, err := translate.CSISpec(pv, c.Scope.Driver)
	return volume{spec, pv, migrated}, err
}

func readVolume(ctx context.Context, c *cluster.Cluster, name string) (*corev1.PersistentVolume, error) {
	if pv := c.Volumes.Get(name); pv != nil {
		return pv, nil
	}
	// The two watches are not in step, and a Warning should be true.
	live, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, queue.Retryf("PV %s %w", name, errNoVolume).
			WithHint("Create it again with the volume's handle and the reclaim policy Retain").
			WakeOn(topicVolume(name))
	case err != nil:
		return nil, err
	case c.Scope.Handle(live) == "":
		return live, nil // another driver's, which the caller finds out
	}
	c.Volumes.ApplyWrite(live)
	if c.Volumes.Get(name) == nil {
		return nil, queue.Retryf("PV %s is not accessible from this node", name).
			WithHint("Use the volume on a node that its node affinity allows")
	}
	// The lock was taken without its handle.
	return nil, queue.Racef("the PV has just arrived")
}

// cachedNodeID returns the driver's present ID of a node, or "".
func cachedNodeID(c *cluster.Cluster, name string) string {
	if node := c.CSINodes.Get(name); node != nil {
		return node.Spec.Drivers[0].NodeID
	}
	return ""
}

// machineOf returns a node's system UUID, or "".
func machineOf(c *cluster.Cluster, name string) string {
	if node := c.Nodes.Get(name); node != nil {
		return node.Status.NodeInfo.SystemUUID
	}
	return ""
}

// presentNodeID returns the driver's present ID of a node.
func presentNodeID(ctx context.Context, c *cluster.Cluster, name string) (string, error) {
	if id := cachedNodeID(c, name); id != "" {
		return id, nil
	}
	live, err := c.Client.StorageV1().CSINodes().Get(ctx, name, metav1.GetOptions{})
	if cluster.IgnoreNotFound(err) != nil {
		return "", queue.Retryf("cannot read the node's CSINode: %w", err).WakeOn(topicNode(name))
	}
	for _, registered := range live.Spec.Drivers { // none if it was not found
		if registered.Name == c.Scope.Driver {
			return registered.NodeID, nil
		}
	}
	return "", queue.Retryf("driver %s is not registered on that node: %w", c.Scope.Driver, errUnregistered).
		WithHint("Check that the driver's node plugin runs there").
		WakeOn(topicNode(name))
}

// volumeName returns the name of an attachment's PV, or "" for an inline volume.
func volumeName(va *storagev1.VolumeAttachment) string {
	return ptr.Deref(va.Spec.Source.PersistentVolumeName, "")
}

func volumeOf(c *cluster.Cluster, va *storagev1.VolumeAttachment) *corev1.PersistentVolume {
	if va == nil || va.Spec.Source.PersistentVolumeName == nil {
		return nil
	}
	return c.Volumes.Get(*va.Spec.Source.PersistentVolumeName)
}

// specOf returns the spec of an attachment's PV or inline volume, untranslated, or nil.
func specOf(c *cluster.Cluster, va *storagev1.VolumeAttachment) *corev1.PersistentVolumeSpec {
	if pv := volumeOf(c, va); pv != nil {
		return &pv.Spec
	}
	return va.Spec.Source.InlineVolumeSpec
}

// unlessChanged returns err, unless it only means that the attachment was deleted or replaced meanwhile.
func unlessChanged(ctx context.Context, c *cluster.Cluster, va *storagev1.VolumeAttachment, err error) error {
	live, getErr := c.Client.StorageV1().VolumeAttachments().Get(ctx, va.Name, metav1.GetOptions{})
	if getErr != nil {
		return err
	}
	deletedMeanwhile := live.DeletionTimestamp != nil && va.DeletionTimestamp == nil
	if live.UID != va.UID || deletedMeanwhile {
		return queue.Racef("the attachment has changed")
	}
	return err
}
