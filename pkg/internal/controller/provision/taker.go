package provision

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is the agreement among per-node sidecars on who makes a copy under place-with-source.
//
// Under --node-deployment only the sidecar of the selected node makes a volume. So one that is in the source's place selects its
// own node, which also has the scheduler start over. A place can have several nodes, so the same write says that the claim is taken.
//
// While no sidecar has the claim, the same annotation names the one that speaks for it. Only that one warns, and polls the source.
// What it writes changes with the source's place, and so makes all others look again.

// selectedNodesTurn is how long the sidecar of the selected node has to take a claim, before another in the same place does.
const selectedNodesTurn = 2 * time.Second

func takenBy(claim *corev1.PersistentVolumeClaim, node string) string {
	return string(claim.UID) + "/" + node
}

func isTaken(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Annotations[wellknown.AnnTakenBy] == takenBy(claim, cluster.SelectedNode(claim))
}

// untaken starts each value of wellknown.AnnTakenBy that names a speaker. No node's name has a slash.
func untaken(claim *corev1.PersistentVolumeClaim) string { return takenBy(claim, "none/") }

func spokenForBy(claim *corev1.PersistentVolumeClaim, node string) string {
	return untaken(claim) + node + "/"
}

// speakersNote is what this sidecar writes as the speaker.
func (n *nodeSelector) speakersNote(claim *corev1.PersistentVolumeClaim, origin plan.Origin) string {
	return fmt.Sprintf("%s%.4x", spokenForBy(claim, n.env.Cluster.Scope.Node), sha256.Sum256([]byte(origin.Place.String())))
}

func topicTaken(claim *corev1.PersistentVolumeClaim) string {
	return plan.TopicToken(claim.UID, translate.Token{Field: translate.FieldClaimAnnotations, Key: wellknown.AnnTakenBy})
}

// needsTaker reports whether a claim is a copy that has a selected node, and that no sidecar in its source's place has taken yet.
func (n *nodeSelector) needsTaker(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	isOnNode := n.env.Cluster.Scope.Node != "" && n.env.Topology
	isCopy := datasource.Of(claim) != nil && n.planner.Serves(class) && translate.PlacesWithSource(class)
	return isOnNode && isCopy && cluster.SelectedNode(claim) != "" && !isTaken(claim)
}

// take takes such a claim if its source is here. It returns nil for a claim that is to go on as any other does.
func (n *nodeSelector) take(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, name string) error {
	own, selected := n.env.Cluster.Scope.Node, cluster.SelectedNode(claim)
	planned := n.planHere(ctx, claim, class, name)
	isUnclear := planned.Err != nil && !errors.Is(planned.Err, plan.ErrSourceElsewhere)
	switch {
	case isUnclear && selected == own:
		return nil
	case isUnclear && planned.Origin.Here:
		return planned.WakeOnInputs(planned.Err)
	case isUnclear:
		return awaitQuietly(planned.WakeOnInputs(planned.Err))
	case planned.Err != nil:
		return n.speakFor(ctx, claim, planned)
	case !planned.Origin.Here:
		return nil
	}
	if left := n.untilOwnTurn(ctx, claim, planned.Intent); left > 0 {
		return queue.Racef("it is another node's turn").After(left)
	}
	if err := n.setSelectedNode(ctx, claim, own, takenBy(claim, own)); err != nil {
		return err
	}
	return queue.Racef("the claim has been taken")
}

// untilOwnTurn lets the selected node go first, and any node with room before one without.
// That one still gets its turn, since a copy may need less room than its size.
func (n *nodeSelector) untilOwnTurn(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, intent translate.VolumeIntent,
) time.Duration {
	own := n.env.Cluster.Scope.Node
	left := -sinceFirstAsked(&n.located, claim.UID)
	if cluster.SelectedNode(claim) != own {
		left += selectedNodesTurn
	}
	if room, err := n.hasRoom(ctx, intent); err != nil || !room {
		left += 2 * selectedNodesTurn
	}
	return max(left, n.full.left(claim, own))
}

// release lets the other nodes in the source's place take a claim that this one had no room for. It returns the refusal.
func (n *nodeSelector) release(ctx context.Context, claim *corev1.PersistentVolumeClaim, origin plan.Origin, refusal error) error {
	if !isTaken(claim) || cluster.SelectedNode(claim) != n.env.Cluster.Scope.Node {
		return refusal
	}
	n.full.note(claim)
	if err := n.setSelectedNode(ctx, claim, cluster.SelectedNode(claim), n.speakersNote(claim, origin)); err != nil {
		return fmt.Errorf("%w, and the claim cannot be left to other nodes: %w", refusal, err)
	}
	return refusal
}

// speakFor is for a claim whose source is on another node. If that goes untaken, the selected
// node's sidecar becomes its speaker, or else the first of the others. It returns nil for a claim that is to go on.
func (n *nodeSelector) speakFor(ctx context.Context, claim *corev1.PersistentVolumeClaim, planned *plan.Plan) error {
	own, selected := n.env.Cluster.Scope.Node, cluster.SelectedNode(claim)
	noted, ownNote := claim.Annotations[wellknown.AnnTakenBy], n.speakersNote(claim, planned.Origin)
	anotherSpeaks := strings.HasPrefix(noted, untaken(claim)) && !strings.HasPrefix(noted, spokenForBy(claim, own))
	waited := sinceFirstAsked(&n.located, claim.UID)
	switch patience := n.patienceWithTaker(claim); {
	case selected == own && noted == ownNote:
		return nil // it may have a record to see to
	case selected == own && waited < 2*selectedNodesTurn:
		return queue.Retry(n.awaitTaker(claim, planned)).After(2*selectedNodesTurn - waited)
	case noted == ownNote:
		return queue.Retry(n.awaitTaker(claim, planned)).WakeOn(topicTaken(claim))
	case selected != own && anotherSpeaks:
		return nil
	case selected != own && waited < patience:
		// The random part has few sidecars write at once.
		delay := patience - waited + rand.N(n.options.onNode.baseDelay+1)
		return queue.Racef("waiting for the sidecar on the source's node").After(delay).WakeOn(topicTaken(claim))
	}
	if err := n.setSelectedNode(ctx, claim, selected, ownNote); err != nil {
		return err
	}
	return queue.Racef("the claim has got a speaker")
}

// patienceWithTaker is how long a claim may go untaken without a Warning.
func (n *nodeSelector) patienceWithTaker(claim *corev1.PersistentVolumeClaim) time.Duration {
	patience := n.options.registrationGrace + 2*selectedNodesTurn
	if cluster.SelectedNode(claim) == "" {
		patience += n.options.onNode.baseDelay
	}
	return patience
}

// awaitQuietly is for a source that may yet turn out to be here. The selected node's sidecar tells the claim what it waits for.
func awaitQuietly(err error) error {
	wanted := queue.RequeueOf(err)
	quiet := queue.Retryf("%s", err.Error()).ShowAs(queue.Deferred).WakeOn(wanted.Topics...)
	for _, poll := range wanted.Polls {
		quiet = quiet.Poll(queue.Poll{Topic: poll.Topic, Ready: queue.Sparse(poll.Ready)})
	}
	return quiet
}

// awaitTaker is for a claim whose source is on another node. No sidecar knows the other nodes, so only time tells that one is gone.
func (n *nodeSelector) awaitTaker(claim *corev1.PersistentVolumeClaim, planned *plan.Plan) error {
	place := planned.Origin.Place.Describe()
	if left := n.patienceWithTaker(claim) - sinceFirstAsked(&n.located, claim.UID); left > 0 {
		return queue.Waitf("waiting for the sidecar where the source is (%s) to take the claim", place).
			WithHint("Check the driver there if this lasts").
			After(left)
	}
	return queue.Retryf("the volume has to be made where its source is (%s), and no sidecar there has taken the claim%s",
		place, planned.Origin.Whence()).
		WithHint("Unless that sidecar gives a reason, bring its node back, or start the driver on it; the claim then goes on. " +
			plan.OrAnywhere(translate.ClassOf(claim))).
		Poll(queue.RequeueOf(planned.Err).Polls...)
}
