//go:build drivers

package drivers_test

import (
	"fmt"
	"slices"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// story does not know its contender. Whatever it leaves is deleted after it.
type story struct {
	name string
	run  func(*bed)
	// isBaseline says that upstream must get through it too.
	isBaseline bool
}

func stories() []story {
	return []story{
		{name: "lifecycle", run: lifecycle, isBaseline: true},
		{name: "restores", run: twentyRestores},
		{name: "mistakes", run: namespaceWithMistakes},
		{name: "orders", run: awkwardOrders},
		{name: "again", run: claimsMadeAgain},
		{name: "sidecar-killed", run: killing((*bed).killSidecars)},
		{name: "driver-killed", run: killing(func(b *bed) { b.process.Kill() })},
		{name: "stall", run: stalledBackend},
	}
}

func lifecycle(b *bed) {
	claim := b.boundClaim("data")
	if hasEveryRole := b.topologyKey == ""; hasEveryRole && harness.IsBound(claim) {
		pv := b.WaitBound(claim)
		attachment := b.NewAttachment(pv, b.node)
		if b.container == "csi-rbdplugin" { // only that chart has an attacher
			b.create(attachment)
			b.await("the attach", func() bool { return b.Get(attachment) && attachment.Status.Attached })
		}
		b.Resize(claim, "2Gi")
		b.await("the expansion", func() bool { return b.Get(pv) && pv.Spec.Capacity.Storage().String() == "2Gi" })
	}
	b.boundClaim("restored", harness.RestoreOf(b.readySnapshot("monday", claim)), harness.Size("2Gi"))
	b.boundClaim("clone", harness.CloneOf(claim), harness.Size("2Gi"))
}

func twentyRestores(b *bed) {
	snapshot := b.readySnapshot("monday", b.boundClaim("data"))
	b.measure("CreateVolume", func() { b.bound(b.claims("restored", 20, harness.RestoreOf(snapshot))...) })
}

// namespaceWithMistakes has a snapshot whose class lacks its Secret, and a clone into a pool that does not exist.
func namespaceWithMistakes(b *bed) {
	tenant := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.ExtraNamespace("tenant")}}
	inTenant := func(claim *corev1.PersistentVolumeClaim) { claim.Namespace = tenant.Name }
	source := b.boundClaim("data", inTenant)
	snapshot := b.NewSnapshot("monday", source, b.SnapshotClass("bare", func(class *harness.SnapshotClass) {
		class.Parameters["clusterID"] = b.snapshotParameters["clusterID"]
	}))
	snapshot.Namespace = tenant.Name
	b.create(snapshot)
	b.await("the snapshot's result", func() bool {
		return b.Get(snapshot) && snapshot.Status != nil && (snapshot.Status.Error != nil || harness.IsReady(snapshot))
	})
	if b.mistake != nil {
		wrong := b.Class("wrong", b.withParameters, b.mistake)
		clone := b.NewClaim("clone", wrong, harness.CloneOf(source), inTenant)
		b.create(clone)
		b.await("the clone's failure", func() bool {
			return slices.ContainsFunc(b.Events(clone), func(e corev1.Event) bool { return e.Reason == "ProvisioningFailed" })
		})
	}
	b.measure("CreateSnapshot", func() { b.remove(tenant) })
}

func awkwardOrders(b *bed) {
	source := b.boundClaim("data")
	snapshot := b.readySnapshot("monday", source)
	restored, clone := b.boundClaim("restored", harness.RestoreOf(snapshot)), b.boundClaim("clone", harness.CloneOf(source))
	b.removeWithVolume(source)
	late := b.boundClaim("late", harness.RestoreOf(snapshot))
	b.remove(snapshot)
	b.removeWithVolume(restored)
	b.expectVolumes(clone, late)

	// These go while they are being made.
	brief := b.NewSnapshot(b.prefix+"brief", clone, b.snapshotClass)
	b.create(brief)
	hasty := slices.Concat(b.claims("plain", 3), b.claims("clone", 3, harness.CloneOf(late)))
	b.Delete(brief)
	for _, claim := range hasty {
		time.Sleep(50 * time.Millisecond)
		b.Delete(claim)
	}
	b.expectVolumes(clone, late)
}

func (b *bed) removeWithVolume(claim *corev1.PersistentVolumeClaim) {
	b.remove(claim)
	b.awaitReclaimed(claim.Spec.VolumeName)
}

// awaitReclaimed waits until a PV is gone or retained.
func (b *bed) awaitReclaimed(name string) {
	b.await("the reclaiming of "+name, func() bool {
		return !slices.ContainsFunc(b.PVs(), func(pv corev1.PersistentVolume) bool {
			return pv.Name == name && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
		})
	})
}

func claimsMadeAgain(b *bed) {
	snapshot := b.readySnapshot("monday", b.boundClaim("source"))
	for name, edits := range map[string][]func(*corev1.PersistentVolumeClaim){"plain": nil, "restored": {harness.RestoreOf(snapshot)}} {
		claim := b.boundClaim(name, edits...)
		for range 3 {
			old := claim.Spec.VolumeName
			if b.remove(claim); len(b.result.stuck) > 0 {
				return
			}
			claim = b.boundClaim(name, edits...)
			b.awaitReclaimed(old)
			b.expectVolumes(claim)
		}
	}
}

func (b *bed) killSidecars() {
	for _, sidecar := range b.sidecars {
		sidecar.Kill()
	}
}

// killing ends a process as soon as a burst has its first PV. Half of the claims go before it is back.
func killing(kill func(*bed)) func(*bed) {
	return func(b *bed) {
		const rounds, burst = 3, 10
		for round := range rounds {
			pvs := b.WatchPVs()
			b.killSidecars()
			claims := b.claims(fmt.Sprint("burst-", round), burst)
			b.restartWhatEnded()
			isOfBurst := func(pv *corev1.PersistentVolume) bool {
				return slices.ContainsFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return pv.Name == "pvc-"+string(claim.UID) })
			}
			for deadline := time.Now().Add(patience); !pvs.Any(isOfBurst) && time.Now().Before(deadline); {
				time.Sleep(time.Millisecond)
			}
			kill(b)
			for _, claim := range claims[burst/2:] {
				b.Delete(claim)
			}
			b.bound(claims[:burst/2]...)
		}
	}
}

// stalledBackend lets clones and plain claims time out. They are deleted and made again before the backend is back.
func stalledBackend(b *bed) {
	source := b.boundClaim("data")
	both := func() []*corev1.PersistentVolumeClaim {
		return slices.Concat(b.claims("plain", 2), b.claims("clone", 2, harness.CloneOf(source)))
	}
	resume := func() { b.process.Signal(syscall.SIGCONT) }
	if b.stall != nil {
		resume = b.stall()
	} else {
		b.process.Signal(syscall.SIGSTOP)
	}
	first := both()
	time.Sleep(b.timeout + 5*time.Second)
	for _, claim := range first {
		b.remove(claim)
	}
	second := both()
	resume()
	b.bound(append(second, source)...)
}
