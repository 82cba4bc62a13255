package attach

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

func topicNode(name string) string        { return "node/" + name }
func topicMounts(node string) string      { return "mounts/" + node }
func topicVolume(name string) string      { return "volume/" + name }
func topicPublishSlot(node string) string { return "slot/" + node }

// handlers turns changes into work. Only a change that could alter the outcome wakes
// a key; our own writes and unrelated edits leave its backoff alone.
func (a *attacher) handlers() (cancels []func()) {
	return []func(){
		a.cluster.Attachments.OnChange(a.attachmentChanged),
		a.cluster.Volumes.OnChange(a.volumeChanged),
		a.cluster.CSINodes.OnChange(a.csiNodeChanged),
		a.cluster.Nodes.OnChange(a.nodeChanged),
	}
}

func (a *attacher) signal(topic string) {
	a.attaching.Signal(topic)
	a.detaching.Signal(topic)
	a.vanished.Queue.Signal(topic)
}

func (a *attacher) enqueueAll() {
	a.inherit()
	for va := range a.cluster.Attachments.All() {
		a.attachmentChanged(va, va)
	}
	for pv := range a.cluster.Volumes.All() {
		a.volumeChanged(pv, pv)
	}
}

func (a *attacher) attachmentChanged(old, now *storagev1.VolumeAttachment) {
	a.enqueue(a.attaching, attaching, old, now)
	a.enqueue(a.detaching, detaching, old, now)
	if a.adopter.needs(now) {
		a.adopting.Add(now.Name)
	}
	if now != nil {
		return
	}
	published := a.setting.hasFinalizer(old) && ownPublication(a.cluster, old).handle != ""
	if !a.vanished.KeepIfVanished(old, published, a.progress.of(old).begunHere) {
		a.forget(old)
	}
}

func (a *attacher) enqueue(q *queue.Queue[string], d direction, old, now *storagev1.VolumeAttachment) {
	va := cmp.Or(now, old)
	switch needed, needs := a.progress.needs(d, old), a.progress.needs(d, now); {
	case needed && !needs:
		q.Wake(va.Name)
		a.events.reporter.Recheck(volumeName(va))
	case needs && (!needed || isForced(now) && !isForced(old)):
		q.Wake(va.Name)
	case needs:
		q.Add(va.Name)
	}
}

// forget drops what is known of an attachment that is over, and wakes what waited for that.
func (a *attacher) forget(va *storagev1.VolumeAttachment) {
	a.vanished.Close(va.UID)
	a.progress.states.Delete(va.UID)
	a.room.forget(va)
	a.attaching.Signal(inuse.Topic(a.cluster.AttachmentHandle(va)))
	if pv := volumeOf(a.cluster, va); a.detacher.isReleasable(pv) {
		a.volumes.Add(pv.Name)
	}
}

func (a *attacher) volumeChanged(old, now *corev1.PersistentVolume) {
	if now == nil {
		return
	}
	// These are the parts of a PV that reach the driver and can be edited.
	publishesAlike := old != nil &&
		slices.Equal(old.Spec.AccessModes, now.Spec.AccessModes) && slices.Equal(old.Spec.MountOptions, now.Spec.MountOptions)
	if !publishesAlike {
		a.signal(topicVolume(now.Name))
	}
	if a.detacher.isReleasable(now) {
		a.volumes.Add(now.Name)
	}
}

func (a *attacher) csiNodeChanged(old, now *storagev1.CSINode) {
	if now != nil && (old == nil || old.Spec.Drivers[0].NodeID != now.Spec.Drivers[0].NodeID) {
		a.signal(topicNode(now.Name))
	}
}

func (a *attacher) nodeChanged(old, now *corev1.Node) {
	switch {
	case old == nil:
		a.signal(topicNode(now.Name))
	case now == nil,
		!slices.Equal(a.cluster.Scope.Mounted(old), a.cluster.Scope.Mounted(now)),
		old.Status.NodeInfo.SystemUUID != now.Status.NodeInfo.SystemUUID:
		a.signal(topicMounts(old.Name))
	}
}
