package advice_test

import (
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// crashedLeader leaves a claim waiting, and the Lease of a pod that is gone or whose container crashes.
func (b *bed) crashedLeader() {
	b.Create(&coordinationv1.Lease{
		ObjectMeta: b.Meta(wellknown.LeaseName(wellknown.RoleProvisioner, b.DriverName)),
		Spec: coordinationv1.LeaseSpec{
			HolderIdentity: new("controller"), LeaseDurationSeconds: new(int32(1)), RenewTime: &metav1.MicroTime{Time: time.Now().Add(-time.Hour)},
		},
	})
	b.Claim("data", b.Class("fast"))
}

// damagedJournal leaves the claim "next" waiting, and returns the journal with the format that it had.
func (b *bed) damagedJournal() (journal *corev1.ConfigMap, format string) {
	sidecar := b.sidecar()
	b.filled()
	sidecar.Kill()
	journal = &corev1.ConfigMap{ObjectMeta: b.Meta(wellknown.JournalName(b.DriverName, ""))}
	b.Update(journal, func() { format, journal.Data["format"] = journal.Data["format"], "99" })
	b.Claim("next", b.NewClass("fast"))
	return journal, format
}

func (b *bed) servesNext() {
	b.sidecar()
	b.WaitBound(b.NewClaim("next", nil))
}

func rowsOfDrivers() []row {
	return append(rowsOfJournals(), []row{
		{step: "checkController", code: "NoAnswer", play: func(b *bed) (string, func()) {
			b.Node("n1", "")
			b.Claim("data", b.Class("fast"))
			return "pvc/data" + b.later(), b.startsSidecar()
		}},
		{code: "InProgress", play: func(b *bed) (string, func()) {
			b.sidecar("--timeout=5m")
			slow := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Hang: true})
			b.Claim("data", b.Class("fast"))
			return "pvc/data", slow.Remove
		}},
		{code: "ProvisioningFailed", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.refuse(testdriver.Create, codes.ResourceExhausted)
			b.Claim("data", b.Class("fast"))
			return "pvc/data", b.Driver.Heal
		}},
		{step: "findController", code: "NoLeader", play: func(b *bed) (string, func()) {
			b.crashedLeader()
			return "pvc/data", then(b.pastes(b.Namespace), b.startsSidecar(harness.FastElection()...))
		}},
		{step: "readCrashLog", code: "DriverDown", play: func(b *bed) (string, func()) {
			b.crashedLeader()
			pod := b.Pod("controller", &corev1.Node{}) // on no node, so that no kubelet is asked for its log
			crashing := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}
			b.UpdateStatus(pod, func() { pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "app", State: crashing}} })
			return "pvc/data", then(b.pastes(), b.startsSidecar(harness.FastElection()...))
		}},
		{step: "readDriverLog", code: "DriverDown", play: func(b *bed) (string, func()) {
			b.Node("n1", "")
			b.warn(b.Claim("data", b.Class("fast")), "PersistentVolumeClaim", wellknown.ReasonProvisioningFailed, "rpc error: dial unix /csi.sock")
			return "pvc/data", b.startsSidecar()
		}},
		{step: "createSecret", code: "SecretMissing", play: func(b *bed) (string, func()) {
			b.sidecar()
			const key = "csi.storage.k8s.io/provisioner-secret-"
			b.Claim("data", b.Class("fast", harness.Param(key+"name", "key"), harness.Param(key+"namespace", b.Namespace)))
			return "pvc/data", b.pastes()
		}},
		{step: "findRival", code: "Rival", play: func(b *bed) (string, func()) {
			b.sidecar()
			pv := b.trashed()
			b.ForceDelete(pv) // as another provisioner would
			return "status " + b.DriverName, then(b.pastes("another process"), func() { b.expireEvents(pv) })
		}},
		{step: "recoverBackend", code: "MissingInBackend", able: listsAndGets, play: func(b *bed) (string, func()) {
			b.sidecar("--audit-interval=200ms")
			c := b.Claim("data", b.Class("fast"))
			pv := b.WaitBound(c)
			backup, _ := b.Driver.Volume(pv.Spec.CSI.VolumeHandle)
			b.Driver.Drop(backup.ID)
			b.WaitEvent(c, wellknown.ReasonVolumeMissing)
			return "pvc/data", func() { b.Driver.AddVolume(backup) }
		}},
		{code: "Warning", play: func(b *bed) (string, func()) {
			b.sidecar()
			c, pv := b.filled()
			va := b.Attachment(pv, b.Node("n1", ""))
			b.WaitAttached(va)
			b.refuse(testdriver.Unpublish, codes.Internal)
			b.Erase("volumeattachments/" + va.Name)
			b.WaitEvent(c, wellknown.ReasonDetachFailed)
			return "pvc/data", b.Driver.Heal
		}},
	}...)
}

// listsAndGets is a driver that can prove a loss.
const listsAndGets = testdriver.CapList | testdriver.CapGetVolume

func rowsOfJournals() []row {
	return []row{
		{step: "mendJournal", code: "JournalUnreadable", play: func(b *bed) (string, func()) {
			journal, format := b.damagedJournal()
			return "status " + b.DriverName, then(func() { b.Update(journal, func() { journal.Data["format"] = format }) }, b.servesNext)
		}},
		{step: "deleteJournal", code: "JournalUnreadable", play: func(b *bed) (string, func()) {
			b.damagedJournal()
			return "pvc/next", then(b.pastes(), b.servesNext)
		}},
		{code: "RecordOpen", play: func(b *bed) (string, func()) {
			b.sidecar()
			lost := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, LoseReply: true})
			c := b.Claim("data", b.Class("fast"))
			b.WaitHit(lost)
			b.Delete(c)
			return "pvc/data", then(lost.Remove, b.ExpectClean)
		}},
	}
}

// failingAttach is seen by a user who may not read events. So the driver's error comes without advice, as it does from upstream.
func (b *bed) failingAttach(fault testdriver.Fault, flags ...string) (target string, sidecar *harness.Sidecar) {
	sidecar = b.sidecar(flags...)
	_, pv := b.filled()
	fault.Method = testdriver.Publish
	b.Driver.Inject(fault)
	b.Attachment(pv, b.Node("n1", ""))
	rights := harness.RBAC{}.With(
		harness.Rule("", "persistentvolumeclaims persistentvolumes", "get list"), harness.Rule("storage.k8s.io", "volumeattachments", "list"))
	return "pvc/data --as=" + b.User(b.Account(rights)), sidecar
}

func rowsOfDriverErrors() []row {
	all := []row{
		{step: "raiseTimeout", code: "AttachFailed", play: func(b *bed) (string, func()) {
			target, sidecar := b.failingAttach(testdriver.Fault{Delay: 2 * time.Second}, "--timeout=1s")
			return target, then(sidecar.Kill, b.startsSidecar("--timeout=1m"))
		}},
		{step: "mendRequest", code: "ProvisioningFailed", play: func(b *bed) (string, func()) {
			b.Node("n1", "")
			c := b.Claim("data", b.Class("fast", harness.Param("forbidden", "true")))
			b.warn(c, "PersistentVolumeClaim", wellknown.ReasonProvisioningFailed, "rpc error: code = InvalidArgument desc = bad parameter")
			return "pvc/data", then(func() { b.ReplaceClass("fast") }, b.startsSidecar())
		}},
		{step: "mendSize", code: "ProvisioningFailed", play: func(b *bed) (string, func()) {
			b.Node("n1", "")
			c := b.Claim("data", b.Class("fast"), harness.Size("9Ti"))
			b.warn(c, "PersistentVolumeClaim", wellknown.ReasonProvisioningFailed, "rpc error: code = OutOfRange desc = too large")
			return "pvc/data", then(b.deletes(c), b.startsSidecar(), b.recreate(c, b.NewClass("fast")))
		}},
	}
	// Only the backend's administrator can mend these.
	for step, code := range map[string]codes.Code{
		"freeCapacity": codes.ResourceExhausted, "mendCredentials": codes.PermissionDenied, "checkExistence": codes.NotFound,
		"checkBackendUse": codes.FailedPrecondition, "removeOtherCause": codes.Internal,
	} {
		all = append(all, row{step: step, code: "AttachFailed", play: func(b *bed) (string, func()) {
			target, _ := b.failingAttach(testdriver.Fault{Err: status.Error(code, "the backend says no")})
			return target, b.Driver.Heal
		}})
	}
	return all
}
