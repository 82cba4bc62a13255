package advice_test

import (
	"cmp"
	"errors"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// trashed returns the PV of the deleted claim "data".
func (b *bed) trashed() *volume {
	c, pv := b.filled(harness.Param(wellknown.ClassDeleteAfter, "3d"))
	b.Delete(c)
	b.WaitFor(pv, "to be in the trash", func() bool { return pv.Annotations[wellknown.AnnDeleteAt] != "" })
	return pv
}

// released returns the PV of the deleted claim "data".
func (b *bed) released(edits ...func(*class)) *volume {
	c, pv := b.filled(edits...)
	b.Delete(c)
	b.WaitPhase(pv, corev1.VolumeReleased)
	return pv
}

// overdue returns a PV whose time in the trash has ended while no sidecar ran.
func (b *bed) overdue() *volume {
	sidecar := b.sidecar()
	pv := b.trashed()
	sidecar.Kill()
	b.Annotate(pv, wellknown.AnnDeleteAt, "2001-01-01T00:00:00Z")
	return pv
}

// superseded returns a PV whose storage a new claim of its name has.
func (b *bed) superseded() *volume {
	b.sidecar("--extra-create-metadata")
	failing := b.refuse(testdriver.Delete, codes.Internal)
	pv := b.released(harness.DirectoryPerClaim)
	b.WaitHit(failing)
	b.write(b.WaitBound(b.Claim("data", b.NewClass("fast"))))
	b.WaitFor(pv, "to be superseded", func() bool { return pv.Annotations[wellknown.AnnSupersededBy] != "" })
	failing.Remove()
	return pv
}

// failed returns a PV with data that Kubernetes cannot reclaim by its policy.
func (b *bed) failed(policy corev1.PersistentVolumeReclaimPolicy) *volume {
	c, pv := b.static()
	b.Update(pv, func() { pv.Spec.PersistentVolumeReclaimPolicy = policy })
	b.Delete(c)
	b.WaitPhase(pv, corev1.VolumeFailed)
	return pv
}

func (b *bed) isGone(objects ...harness.Object) func() { return func() { b.WaitGone(objects...) } }

func rowsOfKeptVolumes() []row {
	return []row{
		{step: "rescueVolume", code: "PVDeleted", play: func(b *bed) (string, func()) {
			pod, c, pv, _ := b.attachedPod("web")
			b.start(pod)
			b.Delete(pv)
			return "pod/web", then(b.pastes(), func() {
				before := pod.UID
				if b.WaitBound(c).DeletionTimestamp != nil || !b.Get(pod) || pod.UID != before || b.Driver.Count(testdriver.Unpublish) > 0 {
					b.T.Errorf("the volume was not rescued under its running pod")
				}
			})
		}},
		{step: "restoreVolume", code: "InTrash", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.trashed()
			return "pvc/data", b.pastes("restored")
		}},
		{step: "restoreVolume", code: "InTrash", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.Delete(b.trashed())
			return "pvc/data", b.pastes()
		}},
		{step: "restoreVolume", code: "TrashOverdue", play: func(b *bed) (string, func()) {
			b.overdue()
			return "pvc/data", then(b.pastes("restored"), b.startsSidecar(), b.CatchUp)
		}},
		{step: "restoreVolume", code: "Retained", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.released(harness.Retain)
			return "pvc/data", b.pastes("restored")
		}},
		{step: "reserveAgain", code: "Retained", play: func(b *bed) (string, func()) {
			pv := b.failed(corev1.PersistentVolumeReclaimRecycle)
			b.Patch(pv, `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
			return "pv/" + pv.Name, then(b.pastes(), func() { b.WaitBound(b.Claim("data", b.NewClass("manual"))) })
		}},
		{step: "keepTrashed", code: "BadDeadline", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.Annotate(b.trashed(), wellknown.AnnDeleteAt, "soon")
			return "pvc/data", then(b.pastes(), b.CatchUp)
		}},
		{step: "keepTrashed", code: "Superseded", play: func(b *bed) (string, func()) {
			return "pv/" + b.superseded().Name, then(b.pastes(), b.CatchUp)
		}},
		{step: "leaveSuperseded", code: "Superseded", play: func(b *bed) (string, func()) {
			return "pv/" + b.superseded().Name, then(b.pastes(), b.CatchUp)
		}},
		{step: "leaveShared", code: "Retained", stays: true, play: func(b *bed) (string, func()) {
			b.sidecar("--extra-create-metadata")
			pv := b.released(harness.Retain, harness.DirectoryPerClaim)
			b.WaitBound(b.Claim("data", b.NewClass("fast")))
			return "pv/" + pv.Name, b.CatchUp
		}},
	}
}

func rowsOfDeletions() []row {
	failing := func(b *bed) string {
		b.sidecar()
		b.refuse(testdriver.Delete, codes.Internal)
		return "pv/" + b.released().Name
	}
	return append(rowsOfRecycling(), []row{
		{step: "keepVolume", code: "DeleteFailed", play: func(b *bed) (string, func()) {
			return failing(b), then(b.pastes(), b.CatchUp, b.Driver.Heal, b.CatchUp)
		}},
		{step: "endDeletion", code: "DeleteFailed", play: func(b *bed) (string, func()) {
			b.erases = true
			return failing(b), b.Driver.Heal
		}},
		{step: "keepVolume", code: "WaitingForDetach", play: func(b *bed) (string, func()) {
			b.sidecar()
			c, pv := b.filled()
			va := b.Attachment(pv, b.Node("n1", ""))
			b.WaitAttached(va)
			b.Delete(c)
			return "pv/" + pv.Name, then(b.pastes(), b.deletes(va), b.isGone(va), b.CatchUp)
		}},
		{code: "DetachFailed", play: func(b *bed) (string, func()) {
			pod, _, _, _ := b.attachedPod("web")
			b.refuse(testdriver.Unpublish, codes.Internal)
			b.Delete(pod)
			return "pvc/data", b.Driver.Heal
		}},
		{step: "eraseRetained", code: "Retained", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.erases = true
			return "pv/" + b.released(harness.Retain).Name, b.pastes()
		}},
		{step: "emptyTrash", code: "TrashOverdue", play: func(b *bed) (string, func()) {
			b.erases = true
			return "pv/" + b.overdue().Name, b.startsSidecar()
		}},
		{step: "eraseByHand", code: "DeleteFailed", play: func(b *bed) (string, func()) {
			pv := b.NewPV("share", "", func(pv *volume) {
				pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{Server: "nfs.invalid", Path: "/data"}}
				pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
				pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: b.Namespace, Name: "data", UID: "gone"}
			})
			b.Create(pv)
			return "pv/" + pv.Name, b.pastes()
		}},
	}...)
}

// endWipe is the kubelet's part for the recycler's pod.
func (b *bed) endWipe(phase corev1.PodPhase) {
	b.Eventually("the recycler's pod", func() error {
		pods, err := b.Client.CoreV1().Pods(b.Namespace).List(b.Ctx, metav1.ListOptions{FieldSelector: "status.phase=Pending"})
		if err != nil || len(pods.Items) == 0 {
			return cmp.Or(err, errors.New("there is none"))
		}
		pods.Items[0].Status.Phase = phase
		_, err = b.Client.CoreV1().Pods(b.Namespace).UpdateStatus(b.Ctx, &pods.Items[0], metav1.UpdateOptions{})
		return err
	})
}

func rowsOfRecycling() []row {
	const withRecycler = "--controllers=provisioner,recycler"
	return []row{
		{step: "runRecycler", code: "NoRecycler", play: func(b *bed) (string, func()) {
			pv := b.failed(corev1.PersistentVolumeReclaimRecycle)
			return "pv/" + pv.Name, then(b.startsSidecar(withRecycler), func() {
				b.endWipe(corev1.PodSucceeded)
				b.WaitPhase(pv, corev1.VolumeAvailable)
			})
		}},
		{step: "keepVolume", code: "RecycleFailed", play: func(b *bed) (string, func()) {
			pv := b.failed(corev1.PersistentVolumeReclaimRecycle)
			b.StartSidecar(withRecycler, "--retry-interval-start=1h", "--retry-interval-max=1h")
			b.endWipe(corev1.PodFailed)
			return "pv/" + pv.Name, then(b.pastes(), func() {
				b.WaitEvent(pv, wellknown.ReasonRecycleStopped)
				b.expireEvents(pv)
			})
		}},
	}
}

// held returns the deleted claim "data", which a finalizer holds.
func (b *bed) held(finalizer string) *claim {
	b.sidecar()
	c, _ := b.filled()
	b.Update(c, func() { c.Finalizers = append(c.Finalizers, finalizer) })
	b.Delete(c)
	return c
}

func rowsOfFinalizers() []row {
	return []row{
		{step: "deletePods", code: "Finalizer", play: func(b *bed) (string, func()) {
			pod, c, _, _ := b.attachedPod("web")
			b.Delete(c)
			return "pvc/data", then(b.keeps, b.deletes(pod), b.isGone(c), b.CatchUp)
		}},
		{step: "checkOwner", code: "Finalizer", play: func(b *bed) (string, func()) {
			c := b.held("example.com/backup")
			return "pvc/data", then(b.keeps, func() { b.Patch(c, `{"metadata":{"finalizers":null}}`) }, b.isGone(c), b.CatchUp)
		}},
		{step: "finishClones", code: "Finalizer", play: func(b *bed) (string, func()) {
			b.sidecar("--timeout=5m")
			c, _ := b.filled()
			slow := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Hang: true})
			b.Claim("clone", b.NewClass("fast"), harness.CloneOf(c))
			b.WaitHit(slow)
			b.Delete(c)
			return "pvc/data", then(b.keeps, slow.Remove, b.isGone(c), b.CatchUp)
		}},
		{step: "finishSnapshot", code: "Finalizer", play: func(b *bed) (string, func()) {
			b.Driver.SetUploading(true)
			_, c := b.snapshot()
			b.WaitFor(c, "to be held", func() bool { return len(c.Finalizers) > 1 })
			b.Delete(c)
			return "pvc/data", then(b.keeps, b.pastes("monday"), func() { b.Driver.SetUploading(false) }, b.isGone(c), b.CatchUp)
		}},
		{step: "checkAttacher", code: "Finalizer", play: func(b *bed) (string, func()) {
			pv := b.write(b.PV("static", func(pv *volume) {
				pv.Spec.StorageClassName, pv.Finalizers = b.Name("none"), []string{wellknown.AttacherFinalizer(b.DriverName)}
			}))
			b.Delete(pv)
			return "pv/" + pv.Name, b.startsSidecar()
		}},
		{step: "checkBinder", code: "Finalizer", alone: true, play: func(b *bed) (string, func()) {
			b.Delete(b.Claim("data", b.Class("fast")))
			return "pvc/data", func() {
				_, err := b.Cluster.StartControllers(b.Ctx, harness.Options{}, harness.VolumeControllers)
				b.Must(err)
			}
		}},
	}
}
