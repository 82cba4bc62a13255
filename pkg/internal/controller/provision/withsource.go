package provision

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is what place-with-source needs beyond its plan: words for the claim's owner, and an agreement among per-node sidecars.

// announcePlace comes whether or not the pod fits, since upstream's provisioner may not read pods.
func (p *pass) announcePlace() {
	place := topology.PlaceOfCSI(p.record.Volume.GetAccessibleTopology())
	if !p.record.Intent.IsWithSource() || place == nil {
		return
	}
	message := fmt.Sprintf("The volume is where its source is (%s), so its pod can run only there. "+
		"If the pod stays Pending, let it run there: check its node selector, affinity, tolerations and other volumes, and the room there. "+
		"To use the data elsewhere, copy it to a claim without a data source.", place.Describe())
	p.creator.Events.NormalOnce(p.record.ClaimRef(), wellknown.ReasonPlacedWithSource, message, report.Fact{})
}

// explainPlace adds to the error of the last call what the source's place may have to do with it.
func (p *pass) explainPlace() error {
	err, sent := p.last.Err, p.record.Intent
	if !driver.Answered(err) {
		return err
	}
	if p.last.Kind == volume.NoRoom && sent.IsWithSource() {
		err = fmt.Errorf("no room where the source is (%s): %w", topology.Place(sent.Segments).Describe(), err)
	}
	advice := p.plan.Origin.Advice(sent)
	if p.plan.Origin.Unusable {
		// No other request can take this one's place until that is mended.
		advice = queue.RequeueOf(p.plan.Err).Hint
		err = queue.Retryf("%s; an earlier request is still tried: %w", p.plan.Err.Error(), err).WakeOn(plan.TopicTopology)
	}
	if advice == "" {
		return err
	}
	// It goes first, because a long hint is cut short.
	return queue.Retry(err).WithHint(strings.TrimSpace(advice + ". " + report.AddHint(err, "")))
}

// refusal is the last call's error for a claim that is handed back, whose Warning has no hint of its own.
func (p *pass) refusal() error {
	if advice := p.plan.Origin.Advice(p.record.Intent); advice != "" {
		return fmt.Errorf("%w. %s", p.last.Err, advice)
	}
	return p.last.Err
}

// Under --node-deployment only the sidecar of the selected node makes a volume. So one that is in the source's place selects its
// own node, which also has the scheduler start over. A place can have several nodes, so the same write says that the claim is taken.

// selectedNodesTurn is how long the sidecar of the selected node has to take a claim, before another in the same place does.
const selectedNodesTurn = 2 * time.Second

func takenBy(claim *corev1.PersistentVolumeClaim, node string) string {
	return string(claim.UID) + "/" + node
}

func isTaken(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Annotations[wellknown.AnnTakenBy] == takenBy(claim, cluster.SelectedNode(claim))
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
	case !planned.Origin.Here:
		return nil
	}
	if left := selectedNodesTurn - sinceFirstAsked(&n.located, claim.UID); selected != own && left > 0 {
		return queue.Racef("it is the selected node's turn").After(left)
	}
	if err := n.setSelectedNode(ctx, claim, own, takenBy(claim, own)); err != nil {
		return err
	}
	return queue.Racef("the claim has been taken")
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
	isSelected, place := cluster.SelectedNode(claim) != "", planned.Origin.Place.Describe()
	left := n.options.registrationGrace + 2*selectedNodesTurn - sinceFirstAsked(&n.located, claim.UID)
	if !isSelected {
		left += n.options.onNode.baseDelay
	}
	switch {
	case left > 0 && isSelected:
		return queue.Waitf("waiting for the sidecar where the source is (%s) to take the claim", place).
			WithHint("Check the driver there if this lasts").
			After(left)
	case left > 0:
		// Every other node's sidecar would say the same.
		return queue.Racef("waiting for the sidecar on the source's node").After(left)
	}
	return queue.Retryf("the volume has to be made where its source is (%s), and no sidecar there has taken the claim", place).
		WithHint("Unless that sidecar gives a reason, bring its node back, or start the driver on it; the claim then goes on. " +
			plan.OrAnywhere(translate.ClassOf(claim))).
		Poll(queue.RequeueOf(planned.Err).Polls...)
}
