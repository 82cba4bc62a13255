package provision

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// handlers turns changes into work. Only a change that could alter the outcome wakes
// a key; any other leaves its backoff alone.
func (p *provisioner) handlers() (cancels []func()) {
	return append(slices.Concat(p.reclaimer.Handlers(), p.copies.Handlers()),
		p.trash.Watch(),
		p.cluster.Claims.OnChange(p.claimChanged),
		p.cluster.Volumes.OnChange(p.volumeChanged),
		p.cluster.Classes.OnChange(p.classChanged),
		p.cluster.Nodes.OnChange(p.nodeChanged),
		p.cluster.CSINodes.OnChange(p.csiNodeChanged),
	)
}

// signal wakes every kind of work that awaits a topic.
func (p *provisioner) signal(topic string) {
	p.claims.Signal(topic)
	p.orphans.Queue.Signal(topic)
	p.reclaimer.Queue.Signal(topic)
}

// wakeOne is for a turn. It wakes a claim and an orphan, since the one that comes second only waits again.
func (p *provisioner) wakeOne(topic string) (more bool) {
	moreClaims := p.claims.SignalSome(topic, 1)
	moreOrphans := p.orphans.Queue.SignalSome(topic, 1)
	return moreClaims || moreOrphans
}

func (p *provisioner) offerRoom(share journal.Share, room int) (more bool) {
	p.orphans.Queue.Signal(records.TopicRoom(share))
	return p.claims.SignalSome(records.TopicRoom(share), room)
}

func (p *provisioner) enqueueAll() {
	for claim := range p.cluster.Claims.All() {
		p.claimChanged(claim, claim)
	}
	for pv := range p.cluster.Volumes.All() {
		p.records.CloseFinished(pv)
		p.reclaimer.Enqueue(pv)
		p.copies.Enqueue(pv)
	}
}

func (p *provisioner) claimChanged(old, now *corev1.PersistentVolumeClaim) {
	if now != nil {
		p.sources.RecheckClaim(now)
	}
	switch waited, waits := p.cluster.NeedsVolume(old), p.cluster.NeedsVolume(now); {
	case waited && !waits:
		p.claimStoppedWaiting(old)
	case waits && (!waited || asksForSomethingElse(old, now)):
		p.nodes.forget(now.UID)
		p.claims.Wake(keyOf(now))
		if p.cluster.Scope.Node != "" {
			p.orphans.WakeRecordsOf(now.UID) // they are kept while another node has the claim
		}
	case waits:
		p.claims.Add(keyOf(now))
		p.signalMetadata(now.UID, translate.FieldClaimLabels, old.Labels, now.Labels)
		p.signalMetadata(now.UID, translate.FieldClaimAnnotations, old.Annotations, now.Annotations)
	}
}

func asksForSomethingElse(old, now *corev1.PersistentVolumeClaim) bool {
	otherNode := cluster.SelectedNode(old) != cluster.SelectedNode(now)
	otherClass := translate.ClassOf(old) != translate.ClassOf(now)
	return otherNode || otherClass || !equality.Semantic.DeepEqual(old.Spec, now.Spec)
}

func (p *provisioner) claimStoppedWaiting(claim *corev1.PersistentVolumeClaim) {
	p.records.GotPV.Delete(claim.UID)
	p.nodes.full.byClaim.Delete(claim.UID)
	p.nodes.forget(claim.UID)
	p.claims.Wake(keyOf(claim))
	p.orphans.WakeRecordsOf(claim.UID)
	if source := datasource.Of(claim); source != nil {
		p.sources.Recheck(*source)
	}
}

// signalMetadata tells of each label or annotation that has changed.
func (p *provisioner) signalMetadata(claim types.UID, field string, old, now map[string]string) {
	if maps.Equal(old, now) {
		return
	}
	p.claims.Signal(plan.TopicMetadata(claim))
	for _, from := range []map[string]string{old, now} {
		for key := range from {
			before, was := old[key]
			after, is := now[key]
			if was != is || before != after {
				p.claims.Signal(plan.TopicToken(claim, translate.Token{Field: field, Key: key}))
			}
		}
	}
}

func (p *provisioner) volumeChanged(old, now *corev1.PersistentVolume) {
	if now != nil {
		p.records.CloseFinished(now)
		return
	}
	ref := old.Spec.ClaimRef
	if ref == nil {
		return
	}
	// A volume that a claim has left behind may have held its quota.
	claim := p.cluster.Claims.Get(cache.Key(ref.Namespace, ref.Name))
	if p.cluster.NeedsVolume(claim) && translate.UnbindableUID(claim.UID) == ref.UID {
		p.claims.Wake(keyOf(claim))
	}
}

// recordClosed wakes what was waiting for that.
func (p *provisioner) recordClosed(r *records.Record) {
	p.turns.Forget(r.Name)
	p.turns.CallOff(r.Name)
	p.orphans.RecordClosed(r)
}

func (p *provisioner) sourceFreed(r *records.Record) {
	p.sources.Recheck(*r.Intent.Source)
	p.reclaimer.Queue.Signal(inuse.Topic(r.Intent.Source.Handle))
}

func (p *provisioner) classChanged(old, now *storagev1.StorageClass) {
	if !translate.IsNewOrCorrected(old, now) {
		return
	}
	for claim := range p.cluster.Claims.All() {
		if p.cluster.NeedsVolume(claim) && translate.ClassOf(claim) == now.Name {
			p.nodes.full.byClaim.Delete(claim.UID)
			p.claims.Wake(keyOf(claim))
		}
	}
}

func (p *provisioner) nodeChanged(old, now *corev1.Node) {
	if old == nil || now == nil || !maps.Equal(old.Labels, now.Labels) {
		p.topologyChanged(cmp.Or(now, old).Name)
	}
}

func (p *provisioner) csiNodeChanged(old, now *storagev1.CSINode) {
	if old == nil || now == nil || !slices.Equal(old.Spec.Drivers[0].TopologyKeys, now.Spec.Drivers[0].TopologyKeys) {
		p.topologyChanged(cmp.Or(now, old).Name)
	}
}

func (p *provisioner) topologyChanged(node string) {
	p.planner.NodesChanged()
	p.claims.Signal(plan.TopicTopology)
	p.claims.Signal(plan.TopicNode(node))
}
