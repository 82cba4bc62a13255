//go:build drivers

package drivers_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

const (
	// patience is how long a step may take. It covers a wait for a late call, and a backoff after it.
	patience = 4 * time.Minute
	// upstreamsLastWord is how long upstream gets to empty the backend once the objects are gone.
	upstreamsLastWord = 20 * time.Second
)

// bed is a driver with one contender's sidecars.
type bed struct {
	*harness.Scenario
	realDriver
	contender string
	pod       *corev1.Pod
	process   *harness.Process
	sidecars  []*harness.Sidecar

	node          *corev1.Node
	class         *storagev1.StorageClass
	snapshotClass *harness.SnapshotClass

	// The rest is for one story. Prefix keeps its names apart from the others'.
	prefix string
	made   []harness.Object
	result result
}

// result is what a story left.
type result struct{ lost, leaked, retained, stuck, notes []string }

func newBed(s *harness.Scenario, d realDriver, contender string) *bed {
	s.InstallSnapshotCRDs()
	b := &bed{Scenario: s, realDriver: d, contender: contender}
	if d.topologyKey == "" {
		b.node = s.Node(nodeName, "")
	} else {
		s.ZoneKey = d.topologyKey
		b.node = s.Node(nodeName, s.Name(nodeName))
	}
	b.class = s.Class("real", harness.Expandable, b.withParameters)
	b.snapshotClass = s.SnapshotClass("real", func(class *harness.SnapshotClass) { class.Parameters = d.snapshotParameters })
	b.pod = install(s, d, contender)
	b.sidecars = sidecarsOf(s, b.pod, d.socket)
	b.restartWhatEnded()
	s.Eventually("the driver's socket", func() error {
		if !b.process.Running() {
			s.T.Fatalf("the driver has ended:\n%s", b.process.Log())
		}
		_, err := os.Stat(d.socket)
		return err
	})
	s.T.Cleanup(func() {
		if log := b.process.Log(); s.T.Failed() {
			s.T.Logf("%s\nthe end of the driver's log:\n%s", s.Dump(), log[max(0, len(log)-8000):])
		}
	})
	return b
}

func (b *bed) withParameters(class *storagev1.StorageClass) {
	maps.Copy(class.Parameters, b.classParameters)
	if b.topologyKey != "" {
		harness.LateBinding(class)
	}
}

// restartWhatEnded does the kubelet's job.
func (b *bed) restartWhatEnded() {
	if b.process == nil || !b.process.Running() {
		i := slices.IndexFunc(b.pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == b.container })
		args, _ := commandLine(b.pod, b.pod.Spec.Containers[i])
		b.process = start(b.Scenario, "driver", b.command(args))
	}
	for _, sidecar := range b.sidecars {
		if !sidecar.Running() {
			sidecar.Launch()
		}
	}
}

// play runs a story, deletes what it made, and compares the backend with what it held before.
func (b *bed) play(t *testing.T, s story) {
	b.prefix, b.made, b.result = s.name+"-", nil, result{}
	listedBefore, volumesBefore := b.list(), b.volumeNames()
	s.run(b)
	b.remove(b.made...)
	isRetained := func(pv corev1.PersistentVolume) bool {
		return pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain || slices.Contains(volumesBefore, pv.Name)
	}
	b.await("the PVs to go", func() bool { return len(slices.DeleteFunc(b.PVs(), isRetained)) == 0 })
	lastWord := map[string]time.Duration{outrigger: patience, upstream: upstreamsLastWord}[b.contender]
	b.within(lastWord, func() bool {
		b.result.leaked = without(b.unnamed(), listedBefore)
		return len(b.result.leaked) == 0
	})
	b.result.retained = without(b.volumeNames(), volumesBefore)

	r := b.result
	t.Logf("lost %d, leaked %d, retained %d, stuck %d %s", len(r.lost), len(r.leaked), len(r.retained), len(r.stuck), r.notes)
	keepsPlainDisks := len(r.retained) > 0 && !b.sharesHandles
	switch {
	case b.contender == outrigger && (len(r.lost)+len(r.leaked)+len(r.stuck) > 0 || keepsPlainDisks):
		t.Errorf("%+v", r)
	case s.isBaseline && len(r.stuck) > 0:
		t.Errorf("upstream does not get through it, so the driver is not set up well: %+v", r)
	}
}

func without(names, others []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return slices.Contains(others, name) })
}

func (b *bed) volumeNames() (names []string) {
	for _, pv := range b.PVs() {
		names = append(names, pv.Name)
	}
	return names
}

// isOf reports whether a name in the backend is that of a PV's volume. Ceph's handles and names end in the same UUID.
func isOf(listed string, pv corev1.PersistentVolume) bool {
	const uuidLength = 36
	handle := pv.Spec.CSI.VolumeHandle
	return strings.HasSuffix(listed, handle[max(0, len(handle)-uuidLength):])
}

// unnamed returns what the backend has and no PV names.
func (b *bed) unnamed() []string {
	listed, pvs := b.list(), b.PVs()
	return slices.DeleteFunc(listed, func(name string) bool {
		return slices.ContainsFunc(pvs, func(pv corev1.PersistentVolume) bool { return isOf(name, pv) })
	})
}

// expectVolumes notes the bound claims whose volume the backend lacks.
func (b *bed) expectVolumes(claims ...*corev1.PersistentVolumeClaim) {
	pvs, listed := b.PVs(), b.list()
	for _, pv := range pvs {
		isWanted := slices.ContainsFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Spec.VolumeName == pv.Name })
		if isWanted && !slices.ContainsFunc(listed, func(name string) bool { return isOf(name, pv) }) {
			b.result.lost = append(b.result.lost, pv.Name)
		}
	}
}

func (b *bed) within(limit time.Duration, holds func() bool) bool {
	for deadline := time.Now().Add(limit); !holds(); time.Sleep(250 * time.Millisecond) {
		if b.restartWhatEnded(); time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// await notes a step that does not end. After one, the story's others get no time.
func (b *bed) await(what string, holds func() bool) {
	limit := patience
	if len(b.result.stuck) > 0 {
		limit = 0
	}
	if !b.within(limit, holds) {
		b.result.stuck = append(b.result.stuck, what)
	}
}

func (b *bed) create(o harness.Object) {
	b.Create(o)
	b.made = append(b.made, o)
}

func (b *bed) claim(name string, edits ...func(*corev1.PersistentVolumeClaim)) *corev1.PersistentVolumeClaim {
	claim := b.NewClaim(b.prefix+name, b.class, edits...)
	if b.topologyKey != "" {
		harness.OnNode(b.node)(claim)
	}
	b.create(claim)
	return claim
}

func (b *bed) claims(name string, n int, edits ...func(*corev1.PersistentVolumeClaim)) (claims []*corev1.PersistentVolumeClaim) {
	for i := range n {
		claims = append(claims, b.claim(fmt.Sprint(name, "-", i), edits...))
	}
	return claims
}

// bound waits for claims, and looks for their volumes.
func (b *bed) bound(claims ...*corev1.PersistentVolumeClaim) {
	for _, claim := range claims {
		b.await("claim "+claim.Name, func() bool { return b.Get(claim) && harness.IsBound(claim) })
	}
	b.expectVolumes(claims...)
}

func (b *bed) boundClaim(name string, edits ...func(*corev1.PersistentVolumeClaim)) *corev1.PersistentVolumeClaim {
	claim := b.claim(name, edits...)
	b.bound(claim)
	return claim
}

func (b *bed) readySnapshot(name string, of *corev1.PersistentVolumeClaim) *snapshotv1.VolumeSnapshot {
	snapshot := b.NewSnapshot(b.prefix+name, of, b.snapshotClass)
	b.create(snapshot)
	b.await("snapshot "+snapshot.Name, func() bool { return b.Get(snapshot) && harness.IsReady(snapshot) })
	return snapshot
}

func (b *bed) remove(objects ...harness.Object) {
	b.Delete(objects...)
	for _, o := range objects {
		b.await("the deletion of "+o.GetName(), func() bool { return !b.Get(o) })
	}
}

// measure notes how long some steps take, and how many calls of a method they cost.
func (b *bed) measure(method string, steps func()) {
	calls := func() (sum float64) {
		for _, sidecar := range b.sidecars {
			count, _ := sidecar.Metric("csi_sidecar_operations_seconds_count", fmt.Sprintf(`method_name="/csi.v1.Controller/%s"`, method))
			sum += count
		}
		return sum
	}
	began, before := time.Now(), calls()
	steps()
	b.result.notes = append(b.result.notes, fmt.Sprintf("%v calls of %s in %.1f s", calls()-before, method, time.Since(began).Seconds()))
}
