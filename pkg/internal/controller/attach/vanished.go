package attach

import (
	"slices"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// The API server looks for finalizers before it deletes, not in the same
// transaction. So a delete that races with our patch removes the attachment
// although it has the finalizer, while its publish is under way. Such an
// attachment is kept in Cluster.Vanished, and detached from there.

const vanishedPrefix = "vanished/"

func vanishedKey(va *storagev1.VolumeAttachment) string { return vanishedPrefix + string(va.UID) }

// lookup returns the attachment that a key of the queues stands for, or nil.
func (c *controller) lookup(key string) *storagev1.VolumeAttachment {
	if strings.HasPrefix(key, vanishedPrefix) {
		return c.Cluster.Vanished.Get(key)
	}
	return c.Cluster.Attachments.Get(key)
}

// keepIfVanished takes the last state of an attachment that is gone, and reports whether it must still be detached.
// One whose finalizer was removed by hand is not: that is an administrator's decision.
func (c *controller) keepIfVanished(last *storagev1.VolumeAttachment) bool {
	if !c.recorded.Get(last.UID) || last.DeletionTimestamp != nil || !slices.Contains(last.Finalizers, c.finalizer) {
		return false
	}
	kept := last.DeepCopy()
	kept.DeletionTimestamp = ptr.To(metav1.Now())
	c.Cluster.Vanished.Set(vanishedKey(kept), kept)
	c.detaching.Add(vanishedKey(kept))
	return true
}

// dropVanished ends a vanished attachment, and reports whether va was one.
func (c *controller) dropVanished(va *storagev1.VolumeAttachment) bool {
	if c.lookup(vanishedKey(va)) == nil {
		return false
	}
	c.Cluster.Vanished.Delete(vanishedKey(va))
	c.forget(va)
	return true
}

// awaitVanished holds a publish while the volume may still be on a node that Kubernetes takes for free.
func (c *controller) awaitVanished(handle string) error {
	for _, va := range c.Cluster.Vanished.Snapshot() {
		if c.Cluster.AttachmentHandle(va) == handle {
			return report.Waitf("the volume is still being detached from node %s", va.Spec.NodeName).On(topicHandle(handle))
		}
	}
	return nil
}
