package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// The contenders.
const (
	outrigger       = "outrigger"
	upstreamTuned   = "tuned"
	upstreamDefault = "default"
)

// scenario is one thing to measure.
type scenario struct {
	// rival is "" for what upstream cannot do.
	rival        string
	capabilities testdriver.Capability
	// setUp runs once for all contenders, before kube-controller-manager starts.
	setUp func(*bench)
	run   func(*trial)
}

// scenarios are these. The flags' help says which sizes each takes.
//
//   - burst: claims on 30 nodes in 3 zones are all provisioned, then attached, detached and deleted. all-burst also expands
//     and snapshots each, no-attach has a driver that does not publish, and default-flags leaves upstream untuned.
//   - footprint: a start beside bound, attached volumes, with one claim waiting. all-footprint adds a pod and a snapshot
//     to each, full-footprint is in features.go, and in foreign nine volumes in ten are another driver's.
//   - slow: a burst with slow calls. chart-slow has the chart's arguments, as have the next three.
//   - two-classes: a slow class alone, and beside one whose creates hang.
//   - busy-source: twenty restores of a snapshot that serves one at a time. long-copy: a clone that long answers Aborted.
//   - queueing, refusing: a backend that serves 20 creates at once, and queues or refuses the rest.
//   - outage: claims on nodes with a segment each, while the backend is down and until each has its PV.
//   - single: one volume at a time. memory: before two bursts and at rest after each. idle: the requests of a quiet minute.
//   - audit: single claims without the audit, and during its passes over a backend that no PV names.
func scenarios() map[string]scenario {
	const usual = testdriver.CapPublish | testdriver.CapTopology
	const allRoles = usual | testdriver.CapExpand | testdriver.CapSnapshot
	small := (*bench).smallCluster
	big, few := func(t *trial) { t.burst(t.volumes) }, func(t *trial) { t.burst(t.few) }
	return map[string]scenario{
		"burst":          {upstreamTuned, usual, small, big},
		"all-burst":      {upstreamTuned, allRoles, (*bench).snapshotCluster, func(t *trial) { t.burst(t.snapshotted) }},
		"all-footprint":  {upstreamTuned, allRoles, (*bench).largeClusterInUse, (*trial).footprint},
		"full-footprint": {upstreamTuned, allRoles | featureCapabilities, (*bench).largeClusterWithFeatures, (*trial).footprint},
		"no-attach":      {upstreamTuned, testdriver.CapTopology, small, big},
		"default-flags":  {upstreamDefault, usual, small, few},
		"slow":           {upstreamTuned, usual, (*bench).slowDriver, few},
		"chart-slow":     {upstreamTuned, usual, (*bench).slowDriver, few},
		"two-classes":    {upstreamTuned, usual, (*bench).smallCluster, (*trial).twoClasses},
		"busy-source":    {upstreamTuned, allRoles, (*bench).snapshotCluster, (*trial).busySource},
		"long-copy":      {upstreamTuned, usual | testdriver.CapClone, small, (*trial).longCopy},
		"queueing":       {upstreamTuned, usual, func(b *bench) { b.crowdedDriver(nil) }, (*trial).crowded},
		"refusing":       {upstreamTuned, usual, func(b *bench) { b.crowdedDriver(errOverload) }, (*trial).crowded},
		"outage":         {upstreamTuned, usual, (*bench).segmentPerNode, (*trial).outage},
		"single":         {upstreamTuned, usual, small, (*trial).single},
		"idle":           {upstreamTuned, usual, small, (*trial).idleHour},
		"memory":         {upstreamTuned, usual, small, (*trial).memory},
		"audit":          {"", testdriver.CapTopology | testdriver.CapList, (*bench).largeBackend, (*trial).audit},
		"footprint":      {upstreamTuned, usual, func(b *bench) { b.largeCluster(1) }, (*trial).footprint},
		"foreign":        {upstreamTuned, usual, func(b *bench) { b.largeCluster(10) }, (*trial).footprint},
	}
}

// bench is a scenario on its control plane.
type bench struct {
	config
	scenario scenario
	name     string
	field    []string

	s     *harness.Scenario
	class *storagev1.StorageClass
	// unnamed counts the backend's volumes that no contender has made.
	unnamed int
	// workers, and the watches, are those of a small cluster.
	workers     []*corev1.Node
	claims      *harness.Watched[*corev1.PersistentVolumeClaim]
	pvs         *harness.Watched[*corev1.PersistentVolume]
	attachments *harness.Watched[*storagev1.VolumeAttachment]

	snapshotClient *snapshotclient.SnapshotV1Client
	// snapshotClass, and the watches, are those of a scenario with all roles.
	snapshotClass *harness.SnapshotClass
	snapshots     *harness.Watched[*snapshotv1.VolumeSnapshot]
	contents      *harness.Watched[*snapshotv1.VolumeSnapshotContent]
}

func newBench(cfg config, name string) (*bench, error) {
	sc, ok := scenarios()[name]
	if !ok {
		return nil, fmt.Errorf("-scenarios: %q is not one of %s", name, strings.Join(scenarioNames(), ", "))
	}
	b := &bench{config: cfg, scenario: sc, name: name, field: []string{outrigger}}
	if cfg.contenders != "" {
		b.field = strings.Split(cfg.contenders, ",")
	} else if os.Getenv("PEER_BIN") != "" && sc.rival != "" {
		b.field = append(b.field, sc.rival)
	}
	for _, contender := range b.field {
		switch contender {
		case outrigger:
		case upstreamTuned, upstreamDefault:
			if _, err := harness.Peer("csi-provisioner"); err != nil {
				return nil, err
			}
		default:
			return nil, fmt.Errorf("-contenders: %q is not one of outrigger, tuned, default", contender)
		}
	}
	return b, nil
}

// perControlPlane gives each run of a scenario that leaves its volumes a bench of its own.
func (b *bench) perControlPlane() (benches []*bench) {
	if !slices.Contains([]string{"outage", "queueing", "refusing", "two-classes", "busy-source", "long-copy"}, b.name) {
		return []*bench{b}
	}
	for range b.repeats {
		for _, contender := range b.field {
			alone := *b
			alone.repeats, alone.field = 1, []string{contender}
			benches = append(benches, &alone)
		}
	}
	return benches
}

func (b *bench) controlPlane() harness.Options {
	realSnapshotController := b.name == "all-burst" && os.Getenv("PEER_BIN") != ""
	return harness.Options{Audit: true, NoControllers: true, PeerSnapshots: realSnapshotController}
}

func (b *bench) run(t harness.T, c *harness.Cluster, all *results) {
	b.s = c.Scenario(t, harness.Setup{ID: "bench", Capabilities: b.scenario.capabilities, Quiet: true, NoSweep: true})
	b.s.Timeout = 30 * time.Minute
	b.class, b.snapshotClient = b.s.Class("class", harness.Expandable), b.s.SnapshotClient()
	t.Logf("%s: setting up", b.name)
	b.scenario.setUp(b)
	b.startBinder()

	field := slices.Clone(b.field)
	for repeat := range b.repeats {
		for _, contender := range field {
			run := b.try(contender, repeat)
			t.Logf("%s, %s, run %d: %s", b.name, contender, repeat+1, run)
			all.Runs = append(all.Runs, run)
		}
		// Nobody always goes first.
		slices.Reverse(field)
	}
}

// startBinder returns once the binder has worked through all that was there before it.
func (b *bench) startBinder() {
	s := b.s
	// Kubernetes' default; but with thousands of claims a pass would take the CPU from the contender.
	options := harness.Options{BinderSync: 15 * time.Second}
	if b.workers == nil || len(b.workers) == b.nodes {
		options.BinderSync = time.Hour
	}
	_, err := s.Cluster.StartControllers(s.Ctx, options, harness.VolumeControllers)
	s.Must(err)
	// The second probe is made after the binder has listed, so it is last in its queues.
	for _, name := range []string{"probe-1", "probe-2"} {
		pv := s.NewPV(name, name, func(pv *corev1.PersistentVolume) { pv.Spec.CSI.Driver = otherDriver })
		s.Create(pv)
		s.WaitPhase(pv, corev1.VolumeAvailable)
		s.WaitBound(s.Claim(name, nil))
	}
}

// forget removes what the last contender left, so that the next starts as on a new cluster.
func (b *bench) forget() {
	s, all := b.s, metav1.ListOptions{}
	s.Must(s.Client.CoordinationV1().Leases(s.Namespace).DeleteCollection(s.Ctx, metav1.DeleteOptions{}, all))
	s.Must(s.Client.CoreV1().ConfigMaps(s.Namespace).DeleteCollection(s.Ctx, metav1.DeleteOptions{}, all))
}

func (b *bench) smallCluster() {
	for i := range 30 {
		node := b.ordinaryNode(i)
		b.s.Create(node, b.s.NewCSINode(node))
		b.workers = append(b.workers, node)
	}
	b.claims, b.pvs, b.attachments = b.s.WatchClaims(), b.s.WatchPVs(), b.s.WatchAttachments()
}

func (b *bench) slowDriver() {
	b.smallCluster()
	b.s.Driver.Inject(testdriver.Fault{Delay: b.slowCall})
}
