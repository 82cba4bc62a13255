package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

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

	nodes                     []*corev1.Node
	immediate, late, changing *storagev1.StorageClass
	claims                    *harness.Watched[*corev1.PersistentVolumeClaim]
	nodeStates                *harness.Watched[*corev1.Node]
	pvs                       *harness.Watched[*corev1.PersistentVolume]
	attachments               *harness.Watched[*storagev1.VolumeAttachment]

	// onCreate holds, by claim name, what to call when the driver is asked for its volume.
	onCreate sync.Map
	// kept holds the handles of retained volumes whose PV was deleted. They must stay for good.
	kept sync.Map
}

func run(t harness.T, c *harness.Cluster, cfg config) *report {
	w := setUp(t, c, cfg)
	if cfg.logs != "" {
		t.Cleanup(w.saveLogs)
	}
	start := time.Now()
	faults := w.injectFaults()
	w.drive(t.Context())
	for what, fault := range faults {
		w.report.add(what, fault.Hits())
	}
	w.settle()
	w.report.took = time.Since(start)
	return w.report
}

func setUp(t harness.T, c *harness.Cluster, cfg config) *world {
	s := c.Scenario(t, harness.Setup{Quiet: true, Capabilities: testdriver.CapPublish | testdriver.CapList | testdriver.CapTopology | testdriver.CapClone})
	w := &world{
		config: cfg, s: s, report: &report{seed: cfg.seed, counts: map[string]int{}, problems: map[string][]string{}},
		immediate: s.Class("immediate"), late: s.Class("late", harness.LateBinding), changing: s.Class("changing", harness.Param(paramEdition, "0")),
		claims: s.WatchClaims(), pvs: s.WatchPVs(), attachments: s.WatchAttachments(), nodeStates: s.WatchNodes(),
	}
	for i := range 6 {
		w.nodes = append(w.nodes, s.Node(fmt.Sprint("node-", i), fmt.Sprint("zone-", i%3), harness.Managed))
	}
	args := []string{
		"--journal=" + cfg.journal, "--extra-create-metadata", "--reconcile-sync=5s", "--worker-threads=50",
		"--retry-interval-start=100ms", "--retry-interval-max=2s",
		"--timeout=" + w.timeout().String(), "--late-call-wait=" + w.timeout().String(),
		"--leader-election", "--leader-election-lease-duration=" + cfg.lease.String(),
		"--leader-election-renew-deadline=" + (cfg.lease * 3 / 4).String(), "--leader-election-retry-period=" + (cfg.lease / 8).String(),
	}
	account := s.Account(harness.OutriggerRBAC())
	for i := range w.replicas {
		r := replica{socket: s.NewSocket(testdriver.Endpoint{}), proxy: s.NewProxy()}
		r.Sidecar = s.NewSidecar(harness.SidecarOptions{Args: args, Account: account, Socket: r.socket, Proxy: r.proxy}).Start()
		w.replicas[i] = r
	}
	return w
}

func (w *world) timeout() time.Duration { return w.lease / 2 }

// random gives each part of the run its own stream, so that a lifecycle's plan depends on the seed alone.
func (w *world) random(stream int) *rand.Rand { return rand.New(rand.NewPCG(w.seed, uint64(stream))) }

// drive starts the lifecycles in batches, with a kill in each, so that every kill meets work under way.
func (w *world) drive(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	slots := make(chan struct{}, w.workers)
	random, next := w.random(-1), 0
	batches := max(w.kills, 1)
	for batch := range batches {
		var await func()
		if w.kills > 0 {
			await = w.armKill(batch, random)
		}
		if batch%2 == 1 {
			wg.Go(func() { w.disturb(ctx, batch/2) })
		}
		for ; next < (batch+1)*w.lifecycles/batches; next++ {
			slots <- struct{}{}
			i := next
			wg.Go(func() {
				defer func() { <-slots }()
				w.live(ctx, i)
			})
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
}

// settle ends every fault, waits until the sidecar has nothing left to do, and takes stock.
func (w *world) settle() {
	s := w.s
	s.Driver.Heal()
	for _, r := range w.replicas {
		r.proxy.Heal()
	}
	w.revive()
	var left []string
	s.Timeout = 2 * w.patience
	start, changed := time.Now(), time.Now()
	s.Until("the run to settle", func() bool {
		now, busy := w.leftovers()
		if !slices.Equal(now, left) {
			left, changed = now, time.Now()
		}
		// Even an empty backend has to stay so for as long as a late call or a takeover may take.
		return time.Since(start) > w.patience || !busy && time.Since(changed) > 2*w.lease
	})

	for _, what := range left {
		kind, text, _ := strings.Cut(what, ": ")
		w.report.problem(kind, "%s", text)
	}
	for handle := range w.kept.Range {
		w.expectVolume(handle.(string), "retained for good")
	}
	for _, violation := range slices.Compact(slices.Sorted(slices.Values(s.Driver.Violations()))) {
		w.report.problem(unsafe, "%s", violation)
	}
	w.revive()
	for _, r := range w.replicas {
		for line := range strings.Lines(r.Log()) {
			if strings.Contains(line, "panic") {
				w.report.problem(exited, "%.300s", line)
			}
		}
	}
	w.report.add("driver calls", s.Driver.Count(testdriver.Mutating()...))
}

// leftovers lists what should be gone, as "kind: text". It is busy if the sidecar still knows of any of it.
func (w *world) leftovers() (left []string, busy bool) {
	for _, what := range w.s.LeftObjects() {
		left = append(left, stuck+": "+what)
	}
	for _, r := range w.replicas {
		if open, _ := r.Metric("outrigger_journal_open_records"); open > 0 {
			left = append(left, fmt.Sprintf("%s: %v open journal records", stuck, open))
		}
	}
	busy = len(left) > 0
	named := map[string]bool{}
	for _, pv := range w.s.PVs() {
		named[pv.Spec.CSI.VolumeHandle] = true
	}
	for _, v := range w.s.Driver.Volumes() {
		if _, kept := w.kept.Load(v.ID); !kept && !named[v.ID] {
			left = append(left, fmt.Sprintf("%s: %s (%s) of claim %s", leaked, v.ID, v.Name, v.Parameters[paramClaim]))
		} else if kept && len(v.Published) > 0 {
			left = append(left, fmt.Sprintf("%s: the publication of %s to %s", leaked, v.ID, v.Nodes()))
		}
	}
	return left, busy
}

// expectVolume notices any deletion up to now, since the driver never uses an ID again.
func (w *world) expectVolume(handle, why string) {
	if _, ok := w.s.Driver.Volume(handle); !ok {
		w.report.problem(lost, "%s was deleted while %s", handle, why)
	}
}

func (w *world) saveLogs() {
	files := map[string]string{"driver.log": harness.Lines(w.s.Driver.Calls(testdriver.Mutating()...), testdriver.Call.String)}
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
