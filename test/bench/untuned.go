package main

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// These scenarios show that Outrigger needs no tuning: it has the chart's arguments and no others.

func (b *bench) usesChart() bool {
	return slices.Contains([]string{"chart-slow", "two-classes", "busy-source", "long-copy"}, b.name)
}

// chartArgs returns the sidecar's arguments in the manifest that the chart's defaults give, but for the addresses.
func (b *bench) chartArgs() []string {
	root, err := tools.Root()
	b.s.Must(err)
	manifest, err := os.ReadFile(filepath.Join(root, "deploy", "outrigger.yaml"))
	b.s.Must(err)
	isAddress := func(arg string) bool {
		return strings.HasPrefix(arg, "--csi-address") || strings.HasPrefix(arg, "--http-endpoint")
	}
	return slices.DeleteFunc(regexp.MustCompile(`(?m)--[a-z]\S*$`).FindAllString(string(manifest), -1), isAddress)
}

// provision makes n claims, and waits until each has its PV or ctx ends. It returns how many have, and how long that took.
func (t *trial) provision(
	ctx context.Context, n int, class *storagev1.StorageClass, edits ...func(*corev1.PersistentVolumeClaim),
) (served float64, took time.Duration) {
	start, pvs := time.Now(), make([]string, n)
	t.each(t.ctx, n, func(ctx context.Context, i int) error {
		claim := t.s.NewClaim("", class, edits...)
		claim.GenerateName = "data-"
		claim, err := t.s.Client.CoreV1().PersistentVolumeClaims(t.s.Namespace).Create(ctx, claim, metav1.CreateOptions{})
		pvs[i] = "pvc-" + string(claim.GetUID())
		return err
	})
	for _, name := range pvs {
		if _, err := t.pvs.Await(ctx, name, nil); err == nil {
			served++
		}
	}
	return served, time.Since(start)
}

// twoClasses serves a slow class alone, and again beside one whose backend never answers. It leaves the volumes.
func (t *trial) twoClasses() {
	t.warmUp()
	isDead := func(c testdriver.Call) bool {
		return c.Request.(*csi.CreateVolumeRequest).Parameters["backend"] == "dead"
	}
	t.s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: isDead, Hang: true})
	t.s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Delay: t.slowCall})
	_, alone := t.provision(t.ctx, t.few, t.s.Class("alone"))

	// Long enough for the first calls to time out, and for their claims to be tried again.
	const dying = 25 * time.Second
	ctx, cancel := context.WithTimeout(t.ctx, dying)
	defer cancel()
	t.provision(ctx, t.volumes, t.s.Class("dead", harness.Param("backend", "dead")))
	_, beside := t.provision(t.ctx, t.few, t.s.Class("beside"))
	t.record("the healthy class alone (s)", alone.Seconds())
	t.record("the healthy class beside the dead one (s)", beside.Seconds())
	t.stop()
}

// busySource restores one snapshot twenty times, on a driver that serves one such call at a time. It leaves the volumes.
func (t *trial) busySource() {
	const restores, copyTime, patience = 20, 200 * time.Millisecond, 90 * time.Second
	t.warmUp()
	source := t.s.Claim("source", t.class)
	t.s.WaitBound(source)
	snapshot := t.s.Snapshot("source", source, t.snapshotClass)
	t.s.WaitReady(snapshot)
	t.s.Driver.SetCloneTime(copyTime)
	class, before := t.s.Class("locking", harness.Habits(testdriver.AbortedForBusySource)), t.s.Driver.Count(testdriver.Create)

	ctx, cancel := context.WithTimeout(t.ctx, patience)
	defer cancel()
	served, took := t.provision(ctx, restores, class, harness.RestoreOf(snapshot))
	t.record("time (s)", took.Seconds())
	t.record("claims that got a PV", served)
	t.record("driver calls", float64(t.s.Driver.Count(testdriver.Create)-before))
	t.stop()
}

// longCopy makes one clone, for which the driver answers Aborted until it is done. It leaves the volumes.
func (t *trial) longCopy() {
	t.warmUp()
	source := t.s.Claim("source", t.class)
	t.s.WaitBound(source)
	t.s.Driver.SetCloneTime(t.copying)
	class, before := t.s.Class("slow", harness.Habits(testdriver.AbortedWhileCloning)), t.s.Driver.Count(testdriver.Create)
	clone := t.s.Claim("clone", class, harness.CloneOf(source))
	_, err := t.claims.Await(t.ctx, clone.Name, harness.IsBound)
	t.s.Must(err)
	calls := t.s.Driver.Calls(testdriver.Create)[before:]
	t.record("from the end of the copy to Bound (s)", (time.Since(calls[0].Start) - t.copying).Seconds())
	t.record("driver calls", float64(len(calls)))
	t.stop()
}
