package attach

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// findLost compares the attachments with the backend's list, and publishes again those that it has dropped.
func (c *controller) findLost(ctx context.Context) {
	// Only what was attached before the list began, and has not changed since, can be judged by it.
	versions := map[string]string{}
	for va := range c.Cluster.Attachments.All() {
		here := c.Cluster.Scope.Node
		if va.Status.Attached && va.DeletionTimestamp == nil && !c.needsAttach(va) && (here == "" || here == va.Spec.NodeName) {
			versions[va.Name] = va.ResourceVersion
		}
	}
	if len(versions) == 0 {
		return
	}
	published, err := c.Driver.Published(ctx, c.MaxEntries)
	if err != nil {
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot list the backend; nothing is repaired until the next --reconcile-sync")
		}
		return
	}
	var lost []*storagev1.VolumeAttachment
	for name, version := range versions {
		if va := c.Cluster.Attachments.Get(name); va != nil && va.ResourceVersion == version && !c.listed(va, published) {
			lost = append(lost, va)
		}
	}
	if c.MaxRepairs > 0 && len(lost) > c.MaxRepairs {
		klog.FromContext(ctx).Info("Repairing only some lost attachments in this pass", "lost", len(lost), "repairing", c.MaxRepairs)
		// At random, so that those which a driver never lists cannot starve the rest.
		rand.Shuffle(len(lost), func(i, j int) { lost[i], lost[j] = lost[j], lost[i] })
		lost = lost[:c.MaxRepairs]
	}
	for _, va := range lost {
		klog.FromContext(ctx).Info("The backend has lost an attachment", "attachment", va.Name, "node", va.Spec.NodeName)
		for _, object := range c.objects(va) {
			c.reporter.Warning(object, wellknown.ReasonAttachmentLost, fmt.Sprintf("The backend no longer has the volume attached to node %s; attaching it again.", va.Spec.NodeName))
		}
		c.lost.Set(va.UID, true)
		c.attaching.Add(va.Name)
	}
}

// listed reports whether the backend has an attachment under the node's recorded or
// present ID. If it cannot be told, it counts as listed.
func (c *controller) listed(va *storagev1.VolumeAttachment, published map[string][]string) bool {
	handle, node := c.Cluster.AttachmentHandle(va), c.Cluster.CSINodes.Get(va.Spec.NodeName)
	if handle == "" || node == nil {
		return true
	}
	nodeID := node.Spec.Drivers[0].NodeID
	if c.Cluster.Scope.InTree != "" {
		if pv := c.volumeOf(va); pv == nil || pv.Spec.CSI == nil {
			repaired, err := translate.ListedHandle(c.Driver.Name, handle, nodeID)
			if err != nil {
				return true
			}
			handle = repaired
		}
	}
	return slices.Contains(published[handle], nodeID) || slices.Contains(published[handle], va.Annotations[wellknown.AnnNodeID])
}
