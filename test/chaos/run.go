package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const reconcileSync = 5 * time.Second

// replica is a sidecar with its own ways to the driver and to the API server.
type replica struct {
	*harness.Sidecar
	socket *testdriver.Socket
	proxy  *proxy.Proxy
}

// world is one run.
type world struct {
	config
	s      *harness.Scenario
	report *report

	replicas [2]replica
	// leader is the index of the replica that called the driver last.
	leader atomic.Int32

	nodes    []*corev1.Node
	changing *storagev1.StorageClass
	// noHabit is the habit of most claims. tagged and sharing are among the other habits, and a plain run has only tagged.
	noHabit                 habit
	habits, tagged, sharing []habit
	vandals                 []*vandal
	// releasing is held for reading while the PV of a deleted claim on shared storage awaits its release. See [world.rollBack].
	releasing sync.RWMutex

	snapshotClass  *snapshotv1.VolumeSnapshotClass
	snapshotClient snapshotclient.VolumeSnapshotInterface
	snapshots      *harness.Watched[*snapshotv1.VolumeSnapshot]

	claims      *harness.Watched[*corev1.PersistentVolumeClaim]
	nodeStates  *harness.Watched[*corev1.Node]
	pvs         *harness.Watched[*corev1.PersistentVolume]
	attachments *harness.Watched[*storagev1.VolumeAttachment]

	// onCreate holds, by claim name, what to call when the driver is asked for its volume.
	onCreate sync.Map
	// onSnapshot holds the same for snapshots, by the handle of their volume.
	onSnapshot sync.Map
	// blocks holds the [block] of each claim name that gets a namesake on shared storage.
	blocks sync.Map
	// hindrances holds, by handle, the [hindrance] to the deletion of a volume whose claim is made again.
	hindrances sync.Map
	// sharers holds the names of the claims whose namesakes share their storage.
	sharers sync.Map
	// claimNames holds each claim's name by the first name of its volume.
	claimNames sync.Map
	// kept holds, by handle, the data of retained volumes whose PV was deleted. It must stay for good.
	kept sync.Map
	// keptClaims holds the names of their claims.
	keptClaims sync.Map
	// stranded holds the UIDs of the superseded PVs in whose place upstream's stand-in has removed another PV.
	stranded sync.Map
	// losses holds the data whose loss has been reported.
	losses sync.Map
	// givenUp holds the message of each VolumeGivenUp by the volume that it names, and snapshotsGivenUp that of each SnapshotGivenUp.
	givenUp, snapshotsGivenUp sync.Map
	// excused holds the names of volumes whose records no sidecar could have kept. See [vandal.strike].
	excused sync.Map
	// halfGrown holds the handles of volumes whose claim may go in the middle of an expansion.
	halfGrown sync.Map
	// everDegraded has the handles of the volumes that the driver has at some time called unhealthy.
	everDegraded sync.Map
}

func has(m *sync.Map, keys ...string) bool {
	return slices.ContainsFunc(keys, func(key string) bool {
		_, found := m.Load(key)
		return found
	})
}

func run(t harness.T, c *harness.Cluster, cfg config) *report {
	w := setUp(t, c, cfg)
	if cfg.logs != "" {
		t.Cleanup(w.saveLogs)
	}
	start := time.Now()
	faults := w.injectFaults()
	endHealth := w.disturbHealth()
	w.drive(t.Context())
	endHealth()
	for what, fault := range faults {
		w.report.add(what, fault.Hits())
	}
	w.settle()
	w.hearAudit()
	w.report.took = time.Since(start)
	return w.report
}

func setUp(t harness.T, c *harness.Cluster, cfg config) *world {
	capabilities := testdriver.CapPublish | testdriver.CapList | testdriver.CapTopology | testdriver.CapClone |
		testdriver.CapExpand | testdriver.CapModify | testdriver.CapSnapshot | testdriver.CapListSnapshots | testdriver.CapGetVolume
	s := c.Scenario(t, harness.Setup{Quiet: true, Capabilities: capabilities | healthCapabilities(cfg)})
	w := &world{
		config: cfg, s: s, report: &report{seed: cfg.seed, counts: map[string]int{}, problems: map[string][]string{}},
		noHabit: habit{name: "none"}.create(s), changing: s.Class("changing", harness.Param(paramEdition, "0")),
		claims: s.WatchClaims(), pvs: s.WatchPVs(), attachments: s.WatchAttachments(), nodeStates: s.WatchNodes(),
	}
	if harness.HasAttributesClasses() {
		s.AttributesClass(tier)
	}
	s.RunSnapshotController()
	w.snapshotClass, w.snapshots = s.SnapshotClass("daily"), s.WatchSnapshots()
	w.snapshotClient = s.SnapshotClient().VolumeSnapshots(s.Namespace)
	for i := range 6 {
		w.nodes = append(w.nodes, s.Node(fmt.Sprint("node-", i), zone(i), harness.Managed))
	}
	args := []string{
		"--extra-create-metadata", "--journal=" + cfg.journal, "--reconcile-sync=" + reconcileSync.String(), "--worker-threads=50",
		"--retry-interval-start=100ms", "--retry-interval-max=2s", "--cloning-protection-threads=10",
		"--timeout=" + w.timeout().String(), "--late-call-wait=" + w.timeout().String(),
		"--list-volumes-interval=" + (cfg.lease / 8).String(),
		"--leader-election", "--leader-election-lease-duration=" + cfg.lease.String(),
		"--leader-election-renew-deadline=" + (cfg.lease * 3 / 4).String(), "--leader-election-retry-period=" + (cfg.lease / 8).String(),
	}
	rights := ownRBAC()
	if cfg.upstreamRBAC {
		rights = upstreamRBAC()
		args = append(args, "--controllers=provisioner,attacher,resizer,snapshotter,healthmonitor")
	} else {
		args = append(args, "--controllers=all", "--audit-interval="+cfg.lease.String())
	}
	w.createHabits()
	if cfg.plain {
		s.Driver.SetHabits(testdriver.NameBeforeSource)
	} else {
		args = append(args, "--journal-give-up-after="+(10*cfg.lease).String())
	}
	if !cfg.plain && cfg.journal != "off" {
		w.vandals = []*vandal{
			w.newVandal(wellknown.RoleProvisioner, wellknown.JournalName(s.DriverName, "")),
			w.newVandal(wellknown.RoleAttacher, wellknown.AttacherJournalName(s.DriverName, "")),
		}
	}
	w.collectWarnings(wellknown.ReasonVolumeGivenUp, "pvc", &w.givenUp)
	w.collectWarnings(wellknown.ReasonSnapshotGivenUp, "snapshot", &w.snapshotsGivenUp)
	w.watchAudit()
	account := s.Account(rights)
	for i := range w.replicas {
		r := replica{socket: s.NewSocket(testdriver.Endpoint{}), proxy: s.NewProxy()}
		r.Sidecar = s.NewSidecar(harness.SidecarOptions{Args: args, Account: account, Socket: r.socket, Proxy: r.proxy}).Start()
		w.replicas[i] = r
	}
	return w
}

func ownRBAC() harness.RBAC {
	rights := harness.OutriggerRBAC(wellknown.RoleResizer, wellknown.RoleSnapshotter, wellknown.RoleAuditor)
	return rights.With(harness.Rule(storagev1.GroupName, "volumeattributesclasses", "get"))
}

// upstreamRBAC adds what the manifests of upstream's resizer and snapshotter grant.
func upstreamRBAC() harness.RBAC {
	const groups = "groupsnapshot.storage.k8s.io"
	return harness.UpstreamRBAC().With(
		harness.Rule("", "pods", "get list watch"),
		harness.Rule("", "persistentvolumeclaims/status", "patch"),
		harness.Rule(storagev1.GroupName, "volumeattributesclasses", "get list watch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotclasses", "get list watch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents", "get list watch update patch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents/status", "update patch"),
		harness.Rule(groups, "volumegroupsnapshotclasses", "get list watch"),
		harness.Rule(groups, "volumegroupsnapshotcontents", "get list watch update patch"),
		harness.Rule(groups, "volumegroupsnapshotcontents/status", "update patch"),
	)
}

func zone(n int) string { return fmt.Sprint("zone-", n%3) }

func (w *world) timeout() time.Duration { return w.lease / 2 }

// random gives each part of the run its own stream, so that a lifecycle's plan depends on the seed alone.
func (w *world) random(stream int) *rand.Rand { return rand.New(rand.NewPCG(w.seed, uint64(stream))) }

// drive starts the lifecycles in batches, with a kill in each, so that every kill meets work under way.
func (w *world) drive(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var wg, disturbances, strikes sync.WaitGroup
	defer wg.Wait()
	defer disturbances.Wait()
	defer cancel()
	slots := make(chan struct{}, w.workers)
	random, next := w.random(-1), 0
	batches := max(w.kills, 1)
	for batch := range batches {
		var await func()
		if w.kills > 0 {
			await = w.armKill(batch, random)
		}
		disturb := func() { w.disturb(ctx, batch/2) }
		// The kill of such a batch sets no trap, so it can wait until the journals are written again.
		vandalized := batch%4 == 3 && len(w.vandals) > 0
		if vandalized {
			disturbances.Wait()
			w.vandalize(ctx, &strikes)
		} else if batch%2 == 1 {
			disturbances.Go(disturb)
		}
		for ; next < (batch+1)*w.lifecycles/batches; next++ {
			slots <- struct{}{}
			i := next
			wg.Go(func() {
				defer func() { <-slots }()
				w.live(ctx, i)
			})
		}
		if vandalized {
			strikes.Wait()
			disturbances.Go(disturb)
		}
		if await != nil {
			await()
		}
		w.s.Must(ctx.Err())
		if (batch+1)%10 == 0 {
			w.s.T.Logf("%s %d lifecycles begun, %d kills", time.Now().Format(time.TimeOnly), next, batch+1)
		}
	}
	wg.Wait()
	disturbances.Wait()
}

func (w *world) vandalize(ctx context.Context, strikes *sync.WaitGroup) {
	for _, v := range w.vandals {
		strikes.Go(func() {
			if err := v.strike(ctx); err != nil {
				w.report.problem(stuck, "%v", err)
			}
		})
	}
}

func (w *world) saveLogs() {
	files := map[string]string{
		"driver.log":    harness.Lines(w.s.Driver.Calls(testdriver.Changing()...), testdriver.Call.String),
		"destroyed.log": harness.Lines(w.s.Driver.Destroyed(), testdriver.Destruction.String),
		"report.log":    w.report.format(math.MaxInt),
		"pvs.log":       harness.Lines(w.s.PVs(), describePV),
		"warnings.log":  harness.Lines(w.s.Warnings(), harness.DescribeEvent),
	}
	for i, r := range w.replicas {
		writes := slices.DeleteFunc(r.proxy.Requests("", ""), func(r proxy.Request) bool { return !r.IsWrite() })
		files[fmt.Sprintf("replica-%d.log", i)] = r.Log()
		files[fmt.Sprintf("replica-%d-writes.log", i)] = harness.Lines(writes, proxy.Request.String)
	}
	w.s.Must(os.MkdirAll(w.logs, 0o755))
	for name, content := range files {
		w.s.Must(os.WriteFile(filepath.Join(w.logs, name), []byte(content), 0o644))
	}
}
