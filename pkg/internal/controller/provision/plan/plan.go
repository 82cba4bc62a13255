// Package plan works out the request that a claim would get now, from the claim, its class and the cluster.
package plan

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// ErrPopulator marks a claim whose data source is neither a snapshot nor a claim.
var ErrPopulator = errors.New("the claim is left to a volume populator")

// TopicToken is a change of one label or annotation of a claim.
func TopicToken(claim types.UID, token translate.Token) string {
	return "token/" + string(claim) + "/" + token.String()
}

// TopicMetadata is a change of any label or annotation of a claim.
func TopicMetadata(claim types.UID) string { return "metadata/" + string(claim) }

// Plan is the intent that a claim would get now, or why it gets none.
type Plan struct {
	Intent translate.VolumeIntent
	Err    error
	// Origin is zero for a claim without a data source.
	Origin Origin
	// NodeGone says that Err is about a selected node that no longer exists.
	NodeGone bool
	// Elsewhere says that the claim is another node's to provision now, under --node-deployment.
	Elsewhere bool
	// topics and polls are the inputs that it read, whose change is worth a retry.
	topics []string
	polls  []queue.Poll
	// afterAnswer are those that cost requests, and so are polled only after the driver has turned their values down.
	afterAnswer []queue.Poll
	// sourceChanged is for a failure that comes of the data source's place.
	sourceChanged queue.Poll
}

// Supersedes reports whether the claim would get another request than the one that it has.
func (p *Plan) Supersedes(intent translate.VolumeIntent) bool {
	return p.Elsewhere || p.Err == nil && p.Intent.Supersedes(intent)
}

// WakeOnInputs makes a failure wake the claim when one of the plan's inputs changes.
func (p *Plan) WakeOnInputs(err error) error {
	if err == nil {
		return nil
	}
	retry := queue.Retry(err).WakeOn(p.topics...).Poll(p.polls...)
	if driver.Answered(err) && queue.IsFailure(err) {
		return retry.Poll(p.afterAnswer...)
	}
	return retry
}

// NodeError returns the plan's error if that is its selected node's fault, or nil.
func (p *Plan) NodeError() *topology.NodeError {
	var nodeErr *topology.NodeError
	errors.As(p.Err, &nodeErr)
	return nodeErr
}

// Options are the flags and gates that plans go by.
type Options struct {
	Enabled, ReadOnly                 bool
	StrictTopology, ImmediateTopology bool
	PreventModeConversion             bool
	CrossNamespace, AttributesClasses bool
}

// Planner makes plans. It reads, and changes nothing.
type Planner struct {
	Settings translate.Settings

	env     *role.Env
	cluster *cluster.Cluster
	options Options
	sources datasource.Resolver
	// nodes and labelled are built on demand, once for each change of the nodes.
	mu       sync.Mutex
	nodes    *topology.Map
	labelled []topology.Node
}

// NewPlanner returns a Planner. It has to be told when NodesChanged.
func NewPlanner(env *role.Env, options Options) *Planner {
	return &Planner{
		env: env, cluster: env.Cluster, options: options,
		Settings: translate.Settings{
			DefaultFSType: env.Tuning.FSType,
			ExtraMetadata: env.Tuning.ExtraMetadata,
			ReadOnly:      options.ReadOnly,
			MultiWriter:   env.Driver.Capabilities.SingleNodeMultiWriter,
			Modify:        env.Driver.Capabilities.Modify,
		},
		sources: datasource.Resolver{
			Cluster: env.Cluster, Driver: env.Driver,
			CrossNamespace: options.CrossNamespace, PreventModeConversion: options.PreventModeConversion,
		},
	}
}

// Serves reports whether new volumes are made for a class, which may be nil.
func (pl *Planner) Serves(class *storagev1.StorageClass) bool {
	return pl.options.Enabled && class != nil && pl.cluster.Scope.Names(class.Provisioner) && !translate.Paused(class)
}

// Plan plans a volume of the given name.
func (pl *Planner) Plan(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, name string) *Plan {
	p := &Plan{}
	p.Err = pl.fill(ctx, p, claim, class, name)
	var tooMuch *translate.MetadataError
	if errors.As(p.Err, &tooMuch) {
		p.topics = append(p.topics, TopicMetadata(claim.UID))
	}
	p.NodeGone = p.NodeError() != nil && pl.isNodeGone(ctx, cluster.SelectedNode(claim))
	return p
}

// PlanAgain plans for a claim that has an open record, and so may have lost its class or its node.
func (pl *Planner) PlanAgain(ctx context.Context, claim *corev1.PersistentVolumeClaim, name string) *Plan {
	class := pl.cluster.Classes.Get(translate.ClassOf(claim))
	selected, here := cluster.SelectedNode(claim), pl.cluster.Scope.Node
	notDue := &Plan{Err: errors.New("the claim is not due")}
	switch served := pl.Serves(class); {
	case here != "" && selected != here:
		// Without a node, a claim with immediate binding waits for one of the instances to select its own.
		notDue.Elsewhere = selected != "" || served && !translate.BindsLate(class)
		return notDue
	case selected != "" && pl.env.Topology && pl.isNodeGone(ctx, selected):
		return &Plan{Err: fmt.Errorf("the selected node %s no longer exists", selected), NodeGone: true}
	case !served || translate.BindsLate(class) && selected == "":
		return notDue
	}
	return pl.Plan(ctx, claim, class, name)
}

func (pl *Planner) fill(
	ctx context.Context,
	p *Plan,
	claim *corev1.PersistentVolumeClaim,
	class *storagev1.StorageClass,
	name string,
) error {
	source := datasource.Of(claim)
	if source == nil && (claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil) {
		return ErrPopulator
	}
	if !pl.env.Driver.Capabilities.CreateDelete {
		return queue.Retryf("driver %s cannot create volumes: it lacks the capability CREATE_DELETE_VOLUME", pl.env.Driver.Name).
			WithHint("Create a PV for this claim by hand")
	}
	in, err := pl.Begin(ctx, p, claim, class, name)
	if err != nil {
		return err
	}
	p.Intent.Node = cluster.SelectedNode(claim)
	if source != nil {
		if err := pl.addSource(ctx, p, in, *source); err != nil {
			return err
		}
	}
	if err := pl.addAttributes(ctx, p, ptr.Deref(claim.Spec.VolumeAttributesClassName, "")); err != nil {
		return err
	}
	return pl.place(p, in)
}

func (pl *Planner) addSource(ctx context.Context, p *Plan, in translate.Input, source translate.Source) error {
	resolve := func(ctx context.Context) (datasource.Resolved, error) {
		return pl.sources.Resolve(ctx, in.Claim, source)
	}
	resolved, err := resolve(ctx)
	if err != nil {
		return err
	}
	p.Intent.Source = &resolved.Source
	changed := queue.Changes("source/"+in.Claim.Namespace, resolved, resolve)
	p.afterAnswer = append(p.afterAnswer, changed)
	p.sourceChanged = queue.Poll{Topic: changed.Topic, Ready: queue.Sparse(changed.Ready)}
	if p.Origin, err = pl.locate(ctx, in, resolved); err != nil {
		return queue.Retry(err).Poll(p.sourceChanged)
	}
	return nil
}

// Begin gives a plan its intent, as yet without a data source, an attributes class or a place. It notes which inputs it has read.
func (pl *Planner) Begin(
	ctx context.Context, p *Plan, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, name string,
) (in translate.Input, err error) {
	in = translate.Input{Name: name, Claim: claim, Class: class}
	in.Read = func(token translate.Token) { p.topics = append(p.topics, TopicToken(claim.UID, token)) }
	if in.Policy, err = translate.ParsePolicy(class); err != nil {
		return in, err
	}
	inTree := class.Provisioner != pl.env.Driver.Name
	if inTree {
		if in.Class, err = translate.CSIClass(class); err != nil {
			return in, err
		}
	}
	if in.Namespace, err = pl.readNamespace(ctx, p, claim.Namespace, in.Policy); err != nil {
		return in, err
	}
	p.Intent, err = translate.NewVolumeIntent(pl.Settings, in)
	p.Intent.Migrated = inTree
	return in, err
}

// readNamespace reads the claim's namespace if a template needs it. Namespaces are
// not watched, so the plan polls for a change of the values that are used.
func (pl *Planner) readNamespace(ctx context.Context, p *Plan, name string, policy translate.Policy) (*corev1.Namespace, error) {
	tokens := slices.DeleteFunc(policy.Tokens(), func(token translate.Token) bool { return !strings.HasPrefix(token.Field, "namespace.") })
	if len(tokens) == 0 {
		return nil, nil
	}
	read := func(ctx context.Context) (*corev1.Namespace, string, error) {
		namespace, err := pl.cluster.Client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, "", fmt.Errorf("cannot read the claim's namespace for the class's templates: %w", err)
		}
		var values []string
		for _, token := range tokens {
			value, found := translate.Input{Namespace: namespace}.Lookup(token)
			values = append(values, fmt.Sprint(token, found, value))
		}
		return namespace, fmt.Sprintf("%q", slices.Sorted(slices.Values(values))), nil
	}
	namespace, before, err := read(ctx)
	changed := func(ctx context.Context) bool {
		_, now, err := read(ctx)
		return err == nil && now != before
	}
	p.polls = append(p.polls, queue.Poll{Topic: "namespace/" + name + "/" + before, Ready: changed})
	return namespace, err
}

func (pl *Planner) addAttributes(ctx context.Context, p *Plan, name string) error {
	if name == "" || !pl.options.AttributesClasses {
		return nil
	}
	if !pl.env.Driver.Capabilities.Modify {
		cause := fmt.Errorf("driver %s cannot apply VolumeAttributesClass %s: it lacks the capability MODIFY_VOLUME", pl.env.Driver.Name, name)
		return queue.Retry(cause).WithHint("Recreate the claim without one")
	}
	read := func(ctx context.Context) (map[string]string, error) { return pl.readAttributes(ctx, name) }
	parameters, err := queue.CheckOrPoll(ctx, "attributes/"+name, read)
	if err != nil {
		return err
	}
	p.Intent.AttributesClass, p.Intent.MutableParameters = name, parameters
	p.afterAnswer = append(p.afterAnswer, queue.Changes("attributes/"+name, parameters, read))
	return nil
}

func (pl *Planner) readAttributes(ctx context.Context, name string) (map[string]string, error) {
	class, err := pl.cluster.AttributesClass(ctx, name)
	switch {
	case apierrors.IsNotFound(err):
		return nil, queue.Retryf("VolumeAttributesClass %s does not exist", name).WithHint("Create it")
	case err != nil:
		return nil, fmt.Errorf("cannot read VolumeAttributesClass %s: %w", name, err)
	case class.DriverName != pl.env.Driver.Name:
		return nil, queue.Retryf("VolumeAttributesClass %s is for driver %s, not %s", name, class.DriverName, pl.env.Driver.Name).
			WithHint("Use a class of this driver")
	}
	return class.Parameters, nil
}

// TopicTopology is a change of any node's place.
const TopicTopology = "topology"

// TopicNode is a change of one node's place.
func TopicNode(name string) string { return TopicTopology + "/" + name }

// place sets where a plan's volume may go.
func (pl *Planner) place(p *Plan, in translate.Input) error {
	intent := &p.Intent
	if !pl.env.Topology && len(in.Policy.Zones) > 0 {
		return queue.Retryf("StorageClass %s sets %s, but driver %s has no topology (or the Topology gate is off)",
			in.Class.Name, wellknown.ClassZones, pl.env.Driver.Name).
			WithHint("Remove that key")
	}
	if !pl.env.Topology {
		return nil
	}
	request := topology.Request{
		ClaimName: in.Claim.Name, Node: intent.Node, Allowed: in.Class.AllowedTopologies,
		Zones: in.Policy.Zones, ZoneKey: in.Policy.ZoneKey,
		Strict: pl.options.StrictTopology, Immediate: pl.options.ImmediateTopology,
	}
	if p.Origin.Followed && p.Origin.Place != nil {
		return pl.placeWithSource(p, request, in.Class.Name)
	}
	requirement, err := pl.nodeMap().Require(request)
	var nodeErr *topology.NodeError
	switch {
	case errors.As(err, &nodeErr):
		return queue.Retry(err).WakeOn(TopicNode(intent.Node))
	case err != nil:
		return queue.Retry(err).
			WithHint(fmt.Sprintf("The claim is retried as soon as StorageClass %s is corrected or a fitting node appears", in.Class.Name)).
			WakeOn(TopicTopology)
	}
	intent.Segments, intent.FirstSegment = requirement.Segments, requirement.First
	return nil
}

func (pl *Planner) isNodeGone(ctx context.Context, name string) bool {
	if pl.cluster.Scope.Node != "" || pl.cluster.Nodes.Get(name) != nil {
		return false
	}
	_, err := pl.cluster.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	return apierrors.IsNotFound(err)
}

// NodesChanged is for a change of any node's place.
func (pl *Planner) NodesChanged() {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	pl.nodes, pl.labelled = nil, nil
}

func (pl *Planner) nodeMap() *topology.Map {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	if pl.nodes == nil {
		pl.nodes = topology.NewMap(pl.listNodes())
	}
	return pl.nodes
}

func (pl *Planner) listNodes() []topology.Node {
	if scope := pl.cluster.Scope; scope.Node != "" {
		return []topology.Node{{Name: scope.Node, Keys: slices.Collect(maps.Keys(scope.Topology)), Labels: scope.Topology}}
	}
	var nodes []topology.Node
	for registered := range pl.cluster.CSINodes.All() {
		if node := pl.cluster.Nodes.Get(registered.Name); node != nil {
			nodes = append(nodes, topology.Node{Name: node.Name, Keys: registered.Spec.Drivers[0].TopologyKeys, Labels: node.Labels})
		}
	}
	return nodes
}
