package plan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file makes a clone or a restore where its source is.
//
// Kubernetes binds a PV to the claim that it names without looking at the selected node. If
// the PV's node affinity does not fit that node, the scheduler starts over, and now goes by the PV.

// ErrSourceElsewhere marks a copy that the sidecar of another node has to make, under --node-deployment.
var ErrSourceElsewhere = errors.New("the data source is on another node")

// Origin is where a claim's data source is.
type Origin struct {
	// Place is nil if that is unknown.
	Place topology.Place
	// Followed says that the class sets place-with-source.
	Followed bool
	// Here says that the volume is to be made there, and that this sidecar's node is in that place, under --node-deployment.
	Here bool
	// Unusable says that the plan's error is about that place: it has no node, or the class excludes it.
	Unusable bool
	// content is the name of a snapshot's.
	content string
	// recorded says that Place is from that content's annotation.
	recorded bool
}

// locate makes no request for a class without the key, which needs the place only to explain a failure.
func (pl *Planner) locate(ctx context.Context, in translate.Input, source datasource.Resolved) (origin Origin, err error) {
	if !pl.env.Topology {
		return origin, nil
	}
	origin = Origin{Followed: in.Policy.PlaceWithSource, content: source.Content, recorded: source.IsRecorded()}
	if !origin.Followed {
		origin.Place, _ = pl.sources.KnownPlace(source)
		return origin, nil
	}
	own := pl.cluster.Scope.Node
	if own == "" {
		origin.Place, err = pl.sources.FindPlace(ctx, source, false)
		return origin, err
	}
	// Every node's sidecar plans this claim, and only the selected one may pay for a list of all PVs.
	claim := pl.cluster.CachedClaim(report.ClaimOf(in.Claim))
	origin.Place, err = pl.sources.FindPlace(ctx, source, claim != nil && cluster.SelectedNode(claim) == own)
	node := pl.listNodes()[0]
	origin.Here = origin.Place.Has(node)
	if !origin.Here && !origin.Place.Excludes(node) {
		origin.Place = nil // it is given by labels that no sidecar knows of its node
	}
	return origin, err
}

// placeWithSource sets where the volume of a plan with a known and followed Origin may go.
func (pl *Planner) placeWithSource(p *Plan, request topology.Request, class string) error {
	if pl.cluster.Scope.Node != "" && !p.Origin.Here {
		return queue.Retry(ErrSourceElsewhere).Poll(p.sourceChanged)
	}
	requirement, byNode, err := pl.nodeMap().RequireIn(p.Origin.Place, pl.labelledNodes(), request)
	if err != nil {
		p.Origin.Unusable = true
		failure := queue.Retryf("the volume has to be made where its source is (%s), and %w%s",
			p.Origin.Place.Describe(), err, p.Origin.Whence()).
			WakeOn(TopicTopology).Poll(p.sourceChanged)
		if errors.Is(err, topology.NoNodeError{}) {
			return failure.WithHint("Bring that node back, or start the driver on it; the claim then goes on at once. " + OrAnywhere(class))
		}
		return failure.WithHint("Let StorageClass " + class + " allow that place, or recreate the claim with a class that does")
	}
	p.Intent.Segments, p.Intent.FirstSegment = requirement.Segments, requirement.First
	p.Intent.SetWithSource()
	if !byNode {
		p.Intent.Node = ""
	}
	return nil
}

// Whence ends a message about a place that cannot be used. An annotation may have been copied from another cluster.
func (o Origin) Whence() string {
	if !o.recorded {
		return ""
	}
	return fmt.Sprintf(". If the snapshot is elsewhere, correct the annotation %s of VolumeSnapshotContent %s",
		wellknown.AnnTopology, o.content)
}

// OrAnywhere is the way out for a copy whose source's place has no node.
func OrAnywhere(class string) string {
	return fmt.Sprintf("If the driver can copy to another place, set %s=false on StorageClass %s", wellknown.ClassPlaceWithSource, class)
}

// labelledNodes is listNodes, once for each change of the nodes. Only a copy with a followed Origin needs it.
func (pl *Planner) labelledNodes() []topology.Node {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	if pl.labelled == nil {
		pl.labelled = pl.listNodes()
	}
	return pl.labelled
}

// Advice says what the source's place may have to do with the failure of a request, or is empty.
func (o Origin) Advice(sent translate.VolumeIntent) string {
	asked := topology.Node{Name: sent.Node, Labels: sent.Preferred()}
	switch {
	case o.Followed && o.Place == nil && o.content != "":
		return fmt.Sprintf("It is not known where the snapshot is. If that matters, annotate VolumeSnapshotContent %s with %s=%s",
			o.content, wellknown.AnnTopology, example(sent))
	case o.Followed && o.Place == nil:
		return "It is not known where the source is, because its PV has no node affinity"
	case !o.Followed && o.Place.Excludes(asked):
		return fmt.Sprintf("The source is in another place (%s). To make the volume there, annotate StorageClass %s with %s=true",
			o.Place.Describe(), sent.Class, wellknown.ClassPlaceWithSource)
	default:
		return ""
	}
}

// example is a value of wellknown.AnnTopology with the driver's keys.
func example(sent translate.VolumeIntent) string {
	var pairs []string
	for key := range sent.Preferred() {
		pairs = append(pairs, key+"=VALUE")
	}
	if len(pairs) == 0 {
		return "NODE-LABEL=VALUE"
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
}
