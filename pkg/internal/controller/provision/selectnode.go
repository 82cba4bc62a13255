package provision

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// nodeSelector changes a claim's selected node: it hands the claim back to the scheduler, or selects its own node.
type nodeSelector struct {
	config
	driver  Driver
	events  *report.Events
	planner *plan.Planner
	full    fullNodes
	// since holds when each claim began to wait for its node, or for its turn to select one.
	since syncx.Map[types.UID, time.Time]
	// located holds when each claim's source was found, under --node-deployment.
	located syncx.Map[types.UID, time.Time]
}

// waited returns the time since it was first asked about a claim with its present node.
func (n *nodeSelector) waited(claim *corev1.PersistentVolumeClaim) time.Duration {
	return sinceFirstAsked(&n.since, claim.UID)
}

func sinceFirstAsked(times *syncx.Map[types.UID, time.Time], claim types.UID) time.Duration {
	if times.Get(claim).IsZero() {
		times.Set(claim, time.Now())
	}
	return time.Since(times.Get(claim))
}

func (n *nodeSelector) forget(claim types.UID) {
	n.since.Delete(claim)
	n.located.Delete(claim)
}

// reconsider returns a plan's error, and hands the claim back to the scheduler if that is its node's fault.
func (n *nodeSelector) reconsider(ctx context.Context, claim *corev1.PersistentVolumeClaim, planned *plan.Plan) error {
	if errors.Is(planned.Err, plan.ErrSourceElsewhere) {
		return n.awaitTaker(claim, planned)
	}
	nodeErr := planned.NodeError()
	if nodeErr == nil {
		return planned.Err
	}
	if !nodeErr.Unregistered || planned.NodeGone {
		return n.reschedule(ctx, claim, planned.Err)
	}
	// A new node is often selected a moment before its driver starts.
	grace := n.options.registrationGrace
	if left := grace - n.waited(claim); left > 0 {
		return queue.Waitf("%w; waiting up to %s for it", planned.Err, grace).
			WithHint("Check the driver's node plugin there; after that time the claim goes back to the scheduler").
			After(left)
	}
	return n.reschedule(ctx, claim, fmt.Errorf("%w, after %s of waiting; check the driver's node plugin there", planned.Err, grace))
}

// leaveFullNode hands a claim back to the scheduler after the driver has found no room for it.
func (n *nodeSelector) leaveFullNode(ctx context.Context, claim *corev1.PersistentVolumeClaim, refusal error) error {
	n.full.note(claim)
	return n.reschedule(ctx, claim, fmt.Errorf("no room for the volume near node %s: %w", cluster.SelectedNode(claim), refusal))
}

// reschedule clears the selected node, and tells the claim why.
func (n *nodeSelector) reschedule(ctx context.Context, claim *corev1.PersistentVolumeClaim, cause error) error {
	node := claim.Annotations[wellknown.AnnSelectedNode]
	if node == "" {
		return cause
	}
	if err := n.setSelectedNode(ctx, claim, "", ""); err != nil {
		return fmt.Errorf("%w, and the claim cannot be handed back to the scheduler: %w", cause, err)
	}
	n.metrics.provisionFailed(claim)
	n.events.Warning(report.ClaimOf(claim), wellknown.ReasonProvisioningFailed,
		report.Sentence(cause)+" The claim is handed back to the scheduler, and is tried again when it has chosen a node.")
	return queue.Retryf("handed back to the scheduler").ShowAs(queue.Deferred)
}

// setSelectedNode also sets wellknown.AnnTakenBy. It does nothing if either has changed meanwhile.
func (n *nodeSelector) setSelectedNode(ctx context.Context, claim *corev1.PersistentVolumeClaim, node, taken string) error {
	c := n.env.Cluster
	wanted := map[string]string{wellknown.AnnSelectedNode: node, wellknown.AnnTakenBy: taken}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		// Upstream's RBAC allows update but not patch, so the whole object must be read.
		live, err := c.LiveClaim(ctx, report.ClaimOf(claim))
		if !c.NeedsVolume(live) {
			return err
		}
		for key, value := range wanted {
			if live.Annotations[key] != claim.Annotations[key] {
				return nil
			}
			delete(live.Annotations, key)
			if value != "" {
				live.Annotations[key] = value
			}
		}
		updated, err := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, live, metav1.UpdateOptions{})
		return cluster.ApplyResult(c.Claims, updated, err)
	})
}

// selectOwnNode is for a claim with immediate binding, under --node-deployment. Every
// node's instance tries, after a random delay so that few write at once.
func (n *nodeSelector) selectOwnNode(
	ctx context.Context,
	claim *corev1.PersistentVolumeClaim,
	class *storagev1.StorageClass,
	name string,
) error {
	if translate.BindsLate(class) || !n.options.onNode.immediate {
		return nil
	}
	if n.since.Get(claim.UID).IsZero() {
		n.since.Set(claim.UID, time.Now())
		delay := rand.N(n.options.onNode.baseDelay + 1)
		return queue.Racef("waiting for this node's turn").After(delay)
	}

	own := n.env.Cluster.Scope.Node
	planned := n.planHere(ctx, claim, class, name)
	switch {
	case errors.Is(planned.Err, plan.ErrSourceElsewhere):
		return n.speakFor(ctx, claim, planned)
	case errors.Is(planned.Err, plan.ErrPopulator) || planned.NodeError() != nil:
		return nil
	case planned.Err != nil:
		return planned.WakeOnInputs(planned.Err)
	case n.isOnAnotherNode(planned.Intent.Source):
		return nil
	}
	room, err := n.hasRoom(ctx, planned.Intent)
	if err != nil {
		return err
	}
	if !room {
		return n.waitForRoom(claim)
	}
	if planned.Origin.Here {
		return n.setSelectedNode(ctx, claim, own, takenBy(claim, own))
	}
	return n.setSelectedNode(ctx, claim, own, "")
}

// planHere plans as if this sidecar's node were selected.
func (n *nodeSelector) planHere(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, name string,
) *plan.Plan {
	here := claim.DeepCopy()
	here.Annotations[wellknown.AnnSelectedNode] = n.env.Cluster.Scope.Node
	return n.planner.Plan(ctx, here, class, name)
}

// isOnAnotherNode reports whether a data source, which may be nil, is a volume that this node does not have.
func (n *nodeSelector) isOnAnotherNode(source *translate.Source) bool {
	return source != nil && source.Kind == translate.KindClaim && len(n.env.Cluster.Volumes.ByIndex(cluster.OfHandle(source.Handle))) == 0
}

func (n *nodeSelector) hasRoom(ctx context.Context, intent translate.VolumeIntent) (bool, error) {
	request, err := intent.CSI(nil)
	if err != nil || !n.env.Driver.Capabilities.Capacity {
		return err == nil, err
	}
	query := &csi.GetCapacityRequest{VolumeCapabilities: request.VolumeCapabilities, Parameters: request.Parameters}
	if n.env.Topology {
		query.AccessibleTopology = &csi.Topology{Segments: n.env.Cluster.Scope.Topology}
	}
	capacity, err := n.driver.GetCapacity(ctx, query)
	largest := capacity.GetMaximumVolumeSize()
	return intent.Bytes <= capacity.GetAvailableCapacity() && (largest == nil || intent.Bytes <= largest.GetValue()), err
}

func (n *nodeSelector) waitForRoom(claim *corev1.PersistentVolumeClaim) error {
	delays := n.options.onNode
	after := queue.Backoff{Start: delays.maxDelay, Max: delays.maxDelay}.Delay(1)
	if n.waited(claim) <= delays.baseDelay {
		return queue.Racef("no room on this node").After(after)
	}
	// Every node has had its turn by now, so this is not just one full node among many.
	return queue.Waitf("no node has taken the claim, and node %s has no room for it", n.env.Cluster.Scope.Node).
		WithHint("Free some space, or recreate the claim smaller").
		After(after)
}

const (
	// maxFullNodes bounds the nodes that are remembered for one claim.
	maxFullNodes = 8
	// maxFullWait stays well within the time for which the scheduler waits for a volume.
	maxFullWait = 2 * time.Minute
)

// fullNodes keeps a claim's backoff while it goes back and forth between Outrigger and the scheduler.
// Each new selection wakes the claim, and the scheduler may well choose the same full node again.
type fullNodes struct {
	backoff queue.Backoff
	byClaim syncx.Map[types.UID, [maxFullNodes]fullNode]
}

type fullNode struct {
	name     string
	refusals int
	until    time.Time
}

// note takes a claim whose selected node has had no room. A first refusal is followed by no wait.
func (f *fullNodes) note(claim *corev1.PersistentVolumeClaim) {
	now := fullNode{name: cluster.SelectedNode(claim), refusals: 1}
	var others []fullNode
	for _, node := range f.byClaim.Get(claim.UID) {
		if node.name == now.name {
			now.refusals += node.refusals
		} else {
			others = append(others, node)
		}
	}
	if now.refusals > 1 {
		now.until = time.Now().Add(min(f.backoff.Delay(now.refusals), maxFullWait))
	}
	latest := [maxFullNodes]fullNode{now}
	copy(latest[1:], others)
	f.byClaim.Set(claim.UID, latest)
}

// left returns how long a node that has been full for a claim is still left alone. That may be negative.
func (f *fullNodes) left(claim *corev1.PersistentVolumeClaim, name string) time.Duration {
	for _, node := range f.byClaim.Get(claim.UID) {
		if node.name == name {
			return time.Until(node.until)
		}
	}
	return 0
}

// await returns nil unless a claim's selected node has just been full for it.
func (f *fullNodes) await(claim *corev1.PersistentVolumeClaim) error {
	left := f.left(claim, cluster.SelectedNode(claim))
	if left <= 0 {
		return nil
	}
	return queue.Retryf("the scheduler has again chosen a node that had no room").
		ShowAs(queue.Busy).
		WithHint("Free some space there, or let the pod run on other nodes").
		After(left)
}
