package provision

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/orphan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// steps is what a pass works with.
type steps struct {
	cluster     *cluster.Cluster
	hasTopology bool
	records     *records.Book
	creator     *volume.Creator
	nodes       *nodeSelector
	orphans     *orphan.Controller
}

// pass takes a waiting claim's record as far as it can go now. It is the only way from a record to the claim's PV: for a
// first try, for a retry and after a crash. Its caller holds the volume's lock.
type pass struct {
	steps
	claim      *corev1.PersistentVolumeClaim
	plan       *plan.Plan
	record     *records.Record
	inspection *orphan.Inspection

	last volume.Reply
	// binding says that the claim's PV is being saved, or may have been. Its place is then held until the record closes.
	binding bool
}

func newPass(s steps, claim *corev1.PersistentVolumeClaim, planned *plan.Plan, r *records.Record) *pass {
	return &pass{steps: s, claim: claim, plan: planned, record: r, inspection: s.orphans.Inspector.Inspect(r, true, time.Now())}
}

// run returns the PV that is to be saved, or why there is none.
func (p *pass) run(ctx context.Context) (_ *corev1.PersistentVolume, err error) {
	r := p.record
	defer func() {
		if !p.binding {
			p.creator.Turns.Release(r.Name)
		}
	}()
	for err == nil {
		if r.IsClosed() {
			return nil, queue.Racef("the record of %s has just changed", r.Name)
		}
		if intact := p.creator.Hold(r); !intact {
			p.last = volume.Reply{}
		}
		s, claimWaits := p.observe()
		if !claimWaits {
			p.orphans.Queue.Wake(r.Name)
			return nil, queue.Racef("the claim has changed")
		}
		s.Facts, s.last = p.inspection.Facts(), p.last.Kind

		switch d := decide(s); d.step {
		case stepCall:
			p.last, err = p.creator.Create(ctx, r, true)
			p.inspection.NoteCall()
		case stepVerify:
			err = p.inspection.Verify(ctx)
		case stepBind:
			return p.bind(ctx)
		default:
			if err := p.setAside(ctx, d.step, s); err != nil {
				return nil, err
			}
			return nil, p.follow(ctx, d.then, s)
		}
	}
	return nil, err
}

// schedulerPatience is how long a volume waits for its claim to be given a node that can reach it.
// Longer, and the room that it takes may be why the scheduler finds none.
const schedulerPatience = 30 * time.Second

// observe describes the claim from the caches, if it still waits for the record. It makes no request.
func (p *pass) observe() (s situation, waits bool) {
	r, planned := p.record, p.plan
	claim := p.cluster.CachedClaim(r.ClaimRef())
	if !p.cluster.NeedsVolume(claim) || p.records.Attempts.IsAbandoned(r) {
		return s, false
	}
	// A claim that has gone to another node's instance needs no new name.
	s.canRename = p.records.Attempts.CanRename() || planned.Elsewhere
	keptWithPV := p.cluster.Volumes.ByIndex(cluster.OfClaim(translate.UnbindableUID(claim.UID)))
	s.leftBehind = len(p.records.Attempts.Abandoned(claim.UID)) + len(keptWithPV)
	s.requestChanged = planned.Supersedes(r.Intent)
	retagged := r.Intent
	retagged.ClaimMutable = planned.Intent.ClaimMutable
	s.onlyTagsChanged = s.requestChanged && !planned.Supersedes(retagged)
	s.stillWorking = time.Since(r.AbortedSince) < queue.RequeueOf(p.last.Err).Patience
	s.nameIsSpoilt = p.isNameSpoilt()

	selected := cluster.SelectedNode(claim)
	planIsForSelected := selected == cluster.SelectedNode(p.claim)
	sameRequest := planned.Err == nil && !s.requestChanged && planIsForSelected
	s.nodeGone = planned.NodeGone && planIsForSelected
	s.nodeUnfit = planned.NodeError() != nil
	anyNodeIsAlike := r.Intent.IsWithSource() && r.Intent.Node == ""
	s.onRequestedNode = p.hasTopology && selected != "" && !anyNodeIsAlike && (selected == r.Intent.Node || sameRequest)
	if r.Volume == nil {
		return s, true
	}
	s.reachesVolume = p.reachesVolume(selected)
	lostItsNode := selected == "" && r.Intent.Node != "" && !planned.Elsewhere
	s.awaitsNode = !s.reachesVolume && lostItsNode && p.nodes.waited(claim) < schedulerPatience
	return s, true
}

// isNameSpoilt leaves alone a volume that may hold data, and one that a slow call may still be making, for which some
// drivers answer AlreadyExists too. A driver that spoils every name gets only a few.
func (p *pass) isNameSpoilt() bool {
	r := p.record
	isOver := (r.Failed || r.Adopted) && p.records.LateCreates.Left(r.Name) == 0
	return driver.CodeOf(p.last.Err) == codes.AlreadyExists && isOver && !r.MaybeUsed && r.Attempt < records.MaxAbandoned
}

// reachesVolume reports whether a claim with a selected node, or none, can still use the volume that was made for it.
func (p *pass) reachesVolume(selected string) bool {
	requested, accessible := p.record.Intent.Node, p.record.Volume.GetAccessibleTopology()
	hasVolume := func(segment topology.Segment) bool { return topology.Reaches(segment, accessible) }
	switch here := p.cluster.Scope.Node; {
	case here != "":
		return selected == here
	case !p.hasTopology || len(accessible) == 0:
		return true
	case p.plan.Err != nil && p.record.Intent.IsWithSource():
		return true
	case p.plan.Intent.IsWithSource():
		// The pod follows its volume.
		return !p.plan.Supersedes(p.record.Intent) || slices.ContainsFunc(p.plan.Intent.Segments, hasVolume)
	case selected == "" && requested == "":
		// Its nodes may all have left, or its class may no longer allow the place.
		offered := p.plan.Intent.Segments
		return !p.plan.Supersedes(p.record.Intent) || len(offered) == 0 || slices.ContainsFunc(offered, hasVolume)
	}
	// Binding without a node to go by would pin the pod to the old one's zone.
	node := p.cluster.Nodes.Get(selected)
	return node != nil && (selected == requested || topology.Reaches(node.Labels, accessible))
}
