package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// each runs a step for n items, with a few requests under way at a time.
func (b *bench) each(ctx context.Context, n int, step func(ctx context.Context, i int) error) {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i := 0; i < n && groupCtx.Err() == nil; i++ {
		group.Go(func() error { return step(groupCtx, i) })
	}
	b.s.Must(group.Wait())
	b.s.Must(context.Cause(ctx))
}

// phase is one step of a lifecycle: a request, and the wait for its outcome.
type phase struct {
	name           string
	request, await func(ctx context.Context, i int) error
}

// lifecycle returns the phases for n volumes.
func (t *trial) lifecycle(n int) []phase {
	s, create, remove := t.s, metav1.CreateOptions{}, metav1.DeleteOptions{}
	claims, attachments := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace), s.Client.StorageV1().VolumeAttachments()
	names, pvs, vas := make([]string, n), make([]*corev1.PersistentVolume, n), make([]string, n)
	pvNames := make([]string, n)
	provision := phase{"provision", func(ctx context.Context, i int) error {
		claim := s.NewClaim("", t.class)
		claim.GenerateName = fmt.Sprintf("data-%d-", i)
		claim, err := claims.Create(ctx, claim, create)
		names[i], pvNames[i] = claim.GetName(), "pvc-"+string(claim.GetUID())
		return err
	}, func(ctx context.Context, i int) (err error) {
		pvs[i], err = t.pvs.Await(ctx, pvNames[i], nil)
		return err
	}}
	// This is Kubernetes' work, which it does for one claim at a time.
	bind := phase{"bind", func(context.Context, int) error { return nil }, func(ctx context.Context, i int) error {
		_, err := t.claims.Await(ctx, names[i], harness.IsBound)
		return err
	}}
	attach := phase{"attach", func(ctx context.Context, i int) error {
		va := s.NewAttachment(pvs[i], t.workers[i%len(t.workers)])
		vas[i] = va.Name
		_, err := attachments.Create(ctx, va, create)
		return err
	}, func(ctx context.Context, i int) error {
		_, err := t.attachments.Await(ctx, vas[i], harness.IsAttached)
		return err
	}}
	detach := phase{"detach",
		func(ctx context.Context, i int) error { return attachments.Delete(ctx, vas[i], remove) },
		func(ctx context.Context, i int) error { return t.attachments.AwaitGone(ctx, vas[i]) }}
	release := phase{"delete",
		func(ctx context.Context, i int) error { return claims.Delete(ctx, names[i], remove) },
		func(ctx context.Context, i int) error { return t.pvs.AwaitGone(ctx, pvs[i].Name) }}
	if t.scenario.capabilities&testdriver.CapPublish == 0 {
		return []phase{provision, bind, release}
	}
	if t.scenario.usesAllRoles() {
		return slices.Concat([]phase{provision, bind, attach}, t.whileAttached(names), []phase{detach, release})
	}
	return []phase{provision, bind, attach, detach, release}
}

// cycle takes n volumes through each phase together, and returns how long each took.
func (t *trial) cycle(n int) (took []measured) {
	for _, p := range t.lifecycle(n) {
		start := time.Now()
		t.each(t.ctx, n, p.request)
		t.each(t.ctx, n, p.await)
		took = append(took, measured{p.name, time.Since(start).Seconds()})
	}
	if left := t.s.Driver.CountVolumes() - t.unnamed; left > 0 {
		t.s.T.Fatalf("%s left %d volumes in the backend", t.result.Contender, left)
	}
	if left := len(t.s.Driver.Snapshots()); left > 0 {
		t.s.T.Fatalf("%s left %d snapshots in the backend", t.result.Contender, left)
	}
	return took
}

// warmUp starts the contender and takes one volume through, which shows that all its roles work.
func (t *trial) warmUp() {
	t.launch()
	t.cycle(1)
}

// finish records the costs of n volumes and the warm-up's.
func (t *trial) finish(n int) {
	// Events are sent in the background.
	t.wait(time.Second)
	cpu, volumes := t.stop(), float64(n+1)
	requests, _ := t.requests()
	t.record("CPU per volume (ms)", 1000*cpu.Seconds()/volumes)
	t.record("API requests per volume", requests/volumes)
	t.record("driver calls per volume", float64(t.s.Driver.Count(testdriver.Changing()...)-t.callsBefore)/volumes)
}

func (t *trial) burst(n int) {
	t.warmUp()
	start := time.Now()
	phases := t.cycle(n)
	t.record("time (s)", time.Since(start).Seconds())
	for _, p := range phases {
		t.record(partPrefix+p.Name+" (s)", p.Value)
	}
	t.finish(n)
}

func (t *trial) single() {
	t.warmUp()
	var names []string
	samples := map[string][]float64{}
	for range t.few {
		names = nil
		for _, p := range t.cycle(1) {
			names, samples[p.Name] = append(names, p.Name), append(samples[p.Name], 1000*p.Value)
		}
		// Alone means that the last volume's tail is over, and so is the 250 ms gap between checks of a cache.
		t.wait(300 * time.Millisecond)
	}
	for _, name := range names {
		t.record(name+", median (ms)", quantile(samples[name], 0.5))
		t.record(name+", 99th percentile (ms)", quantile(samples[name], 0.99))
	}
	t.finish(t.few)
}

func (t *trial) idleHour() {
	t.warmUp()
	t.wait(3 * time.Second)
	t.markAudit()
	t.wait(t.idle)
	other, leases := t.requests()
	t.record("Lease requests per hour", leases/t.idle.Hours())
	t.record("other API requests per hour", other/t.idle.Hours())
	t.stop()
}

func (t *trial) memory() {
	t.warmUp()
	t.record("memory before (MiB)", t.memoryMiB("VmRSS"))
	// The first burst also loads code and fills buffers of a fixed size. Only a leak grows with the second.
	for _, burst := range []string{"one burst", "two bursts"} {
		t.cycle(t.volumes)
		t.wait(t.rest)
		t.record("memory at rest after "+burst+" (MiB)", t.memoryMiB("VmRSS"))
	}
	t.stop()
}

func (t *trial) footprint() {
	s := t.s
	claim := s.Claim(fmt.Sprintf("%s-%d", t.result.Contender, t.result.Repeat), t.class)
	s.WaitEvent(claim, "ExternalProvisioning")
	pvName := "pvc-" + string(claim.UID)
	pvs := s.WatchPV(pvName)

	start := time.Now()
	t.launch()
	_, err := pvs.Await(t.ctx, pvName, nil)
	s.Must(err)
	t.record("time to the first volume (s)", time.Since(start).Seconds())
	t.wait(t.hold - time.Since(start))
	if t.scenario.usesFeatures() && t.result.Contender == outrigger {
		t.timeRelabels()
	}
	t.record("memory at the end (MiB)", t.memoryMiB("VmRSS"))
	t.record("CPU (s)", t.stop().Seconds())
	requests, _ := t.requests()
	t.record("API requests", requests)
	s.WaitBound(claim)
}
