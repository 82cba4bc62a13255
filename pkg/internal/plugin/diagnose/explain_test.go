package diagnose_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// A diagnosis wants a verdict with the codes of all findings, and some words in them.
type diagnosis struct {
	name       string
	start      func() *world
	edit       func(*world)
	want, says string
}

func check(t *testing.T, target diagnose.Ref, cases []diagnosis) {
	t.Helper()
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) {
			w := tc.start()
			if tc.edit != nil {
				tc.edit(w)
			}
			report, found := diagnose.Explain(&w.ClusterState, target)
			got := string(report.Verdict)
			for _, f := range report.Findings {
				got += " " + f.Code
			}
			if !found || got != tc.want || !strings.Contains(fmt.Sprint(report.Findings), tc.says) {
				t.Errorf("got %q, want %q with %q: %+v", got, tc.want, tc.says, report)
			}
		})
	}
}

func theClaim() diagnose.Ref {
	return diagnose.Ref{Kind: diagnose.Claims, Namespace: "shop", Name: "data"}
}

func TestAPendingClaimIsExplained(t *testing.T) {
	const quota = "rpc error: code = ResourceExhausted desc = over quota"
	check(t, theClaim(), []diagnosis{
		{"no class", pending, func(w *world) { w.claim.Spec.StorageClassName = nil }, "Stuck NoClass", "there are: fast"},
		{"an empty class", pending, func(w *world) { w.claim.Spec.StorageClassName = new("") }, "Waiting WaitingForStaticVolume", "existing PV"},
		{
			"a mistyped class",
			pending,
			func(w *world) { w.claim.Spec.StorageClassName = new("fsat") },
			"Stuck ClassMissing",
			`Did you mean "fast"`,
		},
		{"a class unlike any", pending, func(w *world) { w.claim.Spec.StorageClassName = new("slow") }, "Stuck ClassMissing", "Create the class"},
		{
			"a paused class",
			pending,
			func(w *world) { w.class.Annotations[wellknown.ClassProvisioning] = "false" },
			"Waiting WaitingForStaticVolume",
			"provisioning",
		},
		{
			"a mistyped provisioner",
			lateBinding,
			func(w *world) { w.class.Provisioner = "disk.exmaple.com" },
			"Stuck ProvisionerUnknown",
			`Did you mean "disk.example.com"`,
		},
		{
			"a provisioner that is not installed",
			pending,
			func(w *world) { w.class.Provisioner = "other.io" },
			"Stuck ProvisionerUnknown",
			"Install it",
		},
		{
			"a provisioner that is no CSI driver",
			lateBinding,
			func(w *world) { w.class.Provisioner = "other.io/path" },
			"Waiting WaitingForConsumer",
			"",
		},
		{"no consumer", lateBinding, nil, "Waiting WaitingForConsumer", "Create a pod"},
		{"a consumer with nodeName", lateBinding, func(w *world) { w.addPod("web", "n1") }, "Stuck SchedulerBypassed", "nodeSelector"},
		{"an unschedulable consumer", lateBinding, func(w *world) {
			w.addPod("web", "").Status.Conditions = []corev1.PodCondition{
				{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "no CPU"},
			}
		}, "Stuck Unschedulable", "no CPU"},
		{
			"a chosen node without the driver",
			lateBinding,
			func(w *world) { w.claim.Annotations[wellknown.AnnSelectedNode], w.CSINodes = "n1", nil },
			"Stuck DriverNotOnNode",
			"n1",
		},
		{"an expired Lease", pending, (*world).expireLeases, "Stuck NoLeader", "10m ago"},
		{"a released Lease", pending, func(w *world) { w.Leases[0].Spec.HolderIdentity = nil }, "Stuck NoLeader", "released"},
		{"an old Lease in another namespace", pending, func(w *world) {
			live := w.Leases[0].DeepCopy()
			w.expireLeases()
			w.Leases = append(w.Leases, *live)
		}, "Stuck NoAnswer", ""},
		{
			"an old Lease, and election now off",
			pending,
			func(w *world) { w.expireLeases(); w.event(w.claim, "Warning", "ProvisioningFailed", quota) },
			"Stuck ProvisioningFailed",
			"",
		},
		{"a driver that is down", pending, func(w *world) {
			w.event(w.claim, "Warning", "ProvisioningFailed", "The CSI driver is down: its socket closed")
		}, "Stuck DriverDown", "socket closed"},
		{"a leader's pod that crashes", pending, func(w *world) {
			w.expireLeases()
			w.Pods = []corev1.Pod{{ObjectMeta: w.meta("storage", "controller"), Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
				{Name: "plugin", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}},
			}}}}
		}, "Stuck DriverDown", "plugin is in CrashLoopBackOff"},
		{"upstream's error, during its next try", pending, func(w *world) {
			w.event(w.claim, "Warning", "ProvisioningFailed", quota)
			w.event(w.claim, "Normal", "Provisioning", "trying").LastTimestamp.Time = w.Now
		}, "Stuck ProvisioningFailed", "raise the quota"},
		{"Outrigger's wait after an error", pending, func(w *world) {
			w.event(w.claim, "Warning", "ProvisioningFailed", quota)
			e := w.event(w.claim, "Normal", "Provisioning", "Waiting for the snapshot")
			e.LastTimestamp.Time, e.Source.Component = w.Now, driver+"_outrigger"
		}, "Waiting InProgress", "snapshot"},
		{"the binder's stale complaint", pending, func(w *world) {
			w.event(w.claim, "Warning", "ProvisioningFailed", "class not found").Source.Component = "persistentvolume-controller"
		}, "Stuck NoAnswer", "60m ago"},
		{"a missing Secret", pending, func(w *world) {
			w.lacksSecret()
			w.class.Parameters = map[string]string{
				"csi.storage.k8s.io/provisioner-secret-name":      "${pvc.name}-key",
				"csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
			}
		}, "Stuck SecretMissing", "shop/data-key"},
		{"a missing Secret and no leader", pending, func(w *world) {
			ref := w.lacksSecret()
			w.class.Parameters = map[string]string{"csi.storage.k8s.io/secret-name": ref.Name, "csi.storage.k8s.io/secret-namespace": ref.Namespace}
			w.expireLeases()
		}, "Stuck NoLeader SecretMissing", ""},
		{"a new claim", pending, func(w *world) { w.claim.CreationTimestamp = *w.ago(time.Second) }, "Waiting InProgress", ""},
		{"an open record", pending, (*world).openRecord, "Waiting InProgress", "creating"},
		{
			"a damaged journal",
			pending,
			func(w *world) { w.Journals = []diagnose.Journal{{Driver: driver, Damage: "bad"}} },
			"Stuck JournalUnreadable",
			"bad",
		},
		{"a PV that is gone", pending, func(w *world) {
			w.claim.Spec.VolumeName, w.Exists[diagnose.Ref{Kind: diagnose.Volumes, Name: "vol"}] = "vol", false
		}, "Stuck VolumeMissing", "vol"},
		{"a PV in the trash", trashed, func(w *world) {
			w.Claims = pending().Claims
			w.Claims[0].UID, w.Claims[0].Spec.VolumeName = "new", "vol"
		}, "Stuck VolumeTaken", "restore pv/vol"},
	})
}

func TestADeletedClaimIsExplained(t *testing.T) {
	check(t, theClaim(), []diagnosis{
		{"in use", attached, func(w *world) { w.terminate(w.claim, "kubernetes.io/pvc-protection") }, "Stuck Finalizer", "Delete pod web"},
		{
			"being cloned",
			attached,
			func(w *world) { w.terminate(w.claim, wellknown.FinalizerCloneSource) },
			"Stuck Finalizer",
			"belongs to the provisioner",
		},
		{"a stranger's finalizer", attached, func(w *world) {
			w.terminate(w.claim, "example.com/backup")
			w.claim.ManagedFields = []metav1.ManagedFieldsEntry{
				{Manager: "backup-operator", FieldsV1: metav1.NewFieldsV1(`{"f:metadata":{"f:finalizers":{"v:\"example.com/backup\"":{}}}}`)},
			}
		}, "Stuck Finalizer", "written by backup-operator"},
		{"gone, with its volume in the trash", trashed, nil, "Waiting InTrash", "restore vol"},
		{"gone, with a record open", pending, func(w *world) { w.Claims = nil; w.openRecord() }, "Waiting RecordOpen", ""},
	})
}

func TestAPodIsExplained(t *testing.T) {
	moved := func() *world {
		w := attached()
		w.Pods[0].Name = "old"
		w.addPod("web", "n2")
		return w
	}
	check(t, diagnose.Ref{Kind: diagnose.Pods, Namespace: "shop", Name: "web"}, []diagnosis{
		{"running", attached, nil, "OK", ""},
		{"no claim", attaching, func(w *world) { w.Claims, w.Exists[theClaim()] = nil, false }, "Stuck ClaimMissing", "data"},
		{"an ephemeral claim", pending, func(w *world) {
			w.addPod("web", "").Spec.Volumes = []corev1.Volume{
				{Name: "tmp", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}},
			}
			w.claim.Name, w.Classes = "web-tmp", nil
		}, "Stuck ClassMissing", ""},
		{"no attacher", attaching, (*world).expireLeases, "Stuck NoLeader", "No attacher"},
		{"a silent attacher", attaching, nil, "Stuck NoAnswer", "missing permission"},
		{"no driver on the node", attaching, func(w *world) { w.CSINodes = nil }, "Stuck DriverNotOnNode", "n1"},
		{
			"no node",
			attaching,
			func(w *world) { w.Nodes, w.Exists[diagnose.Ref{Kind: diagnose.Nodes, Name: "n1"}] = nil, false },
			"Stuck NodeMissing",
			"",
		},
		{
			"no publish Secret",
			attaching,
			func(w *world) { w.pv.Spec.CSI.ControllerPublishSecretRef = w.lacksSecret() },
			"Stuck SecretMissing",
			"attach",
		},
		{
			"no stage Secret",
			attaching,
			func(w *world) { w.va.Status.Attached, w.pv.Spec.CSI.NodeStageSecretRef = true, w.lacksSecret() },
			"Stuck SecretMissing",
			"mount",
		},
		{
			"the driver's error",
			attaching,
			func(w *world) { w.va.Status.AttachError = &storagev1.VolumeError{Message: "no slot"} },
			"Stuck AttachFailed",
			"no slot",
		},
		{"a failed mount", attaching, func(w *world) {
			w.va.Status.Attached = true
			w.event(w.pod, "Warning", "FailedMount", `volume "vol": bad superblock`)
		}, "Stuck MountFailed", "bad superblock"},
		{"another volume's failed mount", attaching, func(w *world) {
			w.va.Status.Attached = true
			w.event(w.pod, "Warning", "FailedMount", "configmap not found")
		}, "Waiting PodPending", "describe pod"},
		{"attached elsewhere", moved, nil, "Stuck AttachedElsewhere", "Stop pod old"},
		{"attached to a dead node", moved, func(w *world) { w.Nodes[0].Status.Conditions = nil }, "Stuck AttachedElsewhere", "out-of-service"},
		{"failing to detach elsewhere", moved, func(w *world) {
			w.terminate(w.va)
			w.va.Status.DetachError = &storagev1.VolumeError{Message: "busy"}
		}, "Stuck DetachFailed AttachedElsewhere", "busy"},
		{
			"shared with another node",
			moved,
			func(w *world) { w.pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany} },
			"Waiting PodPending",
			"",
		},
		{"seen by a tenant", attaching, func(w *world) {
			w.event(w.claim, "Warning", "AttachFailed", "No slot. Next try in 4s.")
			w.Volumes, w.Attachments, w.Unread[diagnose.Volumes], w.Unread[diagnose.Attachments] = nil, nil, "forbidden", "forbidden"
		}, "Stuck AttachFailed", "No slot"},
	})
}

func TestAVolumeIsExplained(t *testing.T) {
	policy := func(p corev1.PersistentVolumeReclaimPolicy) func(*world) {
		return func(w *world) { w.pv.Spec.PersistentVolumeReclaimPolicy = p }
	}
	check(t, diagnose.Ref{Kind: diagnose.Volumes, Name: "vol"}, []diagnosis{
		{"in use", attached, nil, "OK", ""},
		{"retained", released, policy(corev1.PersistentVolumeReclaimRetain), "OK Retained", ""},
		{"no recycler", released, policy(corev1.PersistentVolumeReclaimRecycle), "Stuck NoRecycler", "--controllers"},
		{"a failing wipe", attached, func(w *world) {
			policy(corev1.PersistentVolumeReclaimRecycle)(w)
			w.pv.Annotations[wellknown.AnnWiping], w.pv.Status.Message = "data", "Outrigger recycler: The pod failed. Next try in 4s."
		}, "Stuck RecycleFailed", "The pod failed"},
		{"in the trash", trashed, nil, "Waiting InTrash", "3h from now"},
		{
			"overdue",
			trashed,
			func(w *world) { w.pv.Annotations[wellknown.AnnDeleteAt] = "2030-01-01T12:00:00Z" },
			"Stuck TrashOverdue",
			"24h ago",
		},
		{"a bad deadline", trashed, func(w *world) { w.pv.Annotations[wellknown.AnnDeleteAt] = "soon" }, "Stuck BadDeadline", ""},
		{"still attached", released, func(w *world) { w.Attachments = attached().Attachments }, "Waiting WaitingForDetach", "n1"},
		{"no provisioner", released, (*world).expireLeases, "Stuck NoLeader", ""},
		{
			"upstream's error",
			released,
			func(w *world) { w.event(w.pv, "Warning", "VolumeFailedDelete", "has snapshots") },
			"Stuck DeleteFailed",
			"has snapshots",
		},
		{
			"Outrigger's error, its event expired",
			released,
			func(w *world) { w.pv.Status.Message = "Outrigger provisioner: Has snapshots. Next try in 5m." },
			"Stuck DeleteFailed",
			"Has snapshots",
		},
		{"no deletion Secret", released, func(w *world) {
			ref := w.lacksSecret()
			w.pv.Annotations = map[string]string{wellknown.AnnDeletionSecretName: ref.Name, wellknown.AnnDeletionSecretNamespace: ref.Namespace}
		}, "Stuck SecretMissing", "delete"},
		{
			"deleted before its claim",
			attached,
			func(w *world) { w.terminate(w.pv, "kubernetes.io/pv-protection") },
			"Stuck PVDeleted",
			"restore pv/vol",
		},
		{"deleted after a DeleteVolume that may have worked", attached, func(w *world) {
			w.terminate(w.pv, "kubernetes.io/pv-protection")
			w.pv.Annotations[wellknown.AnnMaybeDeleted] = "2030-01-02T11:00:00Z"
		}, "Stuck PVDeleted", "may be gone"},
		{"an attacher that was uninstalled", released, func(w *world) {
			w.pv.Status.Phase, w.Leases = corev1.VolumeAvailable, nil
			w.terminate(w.pv, wellknown.AttacherFinalizer(driver))
		}, "Stuck Finalizer", "the attacher of " + driver},
	})
}

func TestNothingIsConcludedFromWhatCannotBeRead(t *testing.T) {
	hide := func(kinds ...diagnose.Kind) func(*world) {
		return func(w *world) {
			w.Classes, w.CSIDrivers, w.CSINodes, w.Leases = nil, nil, nil, nil
			for _, kind := range kinds {
				w.Unread[kind] = "forbidden"
			}
		}
	}
	check(t, theClaim(), []diagnosis{
		{"classes", pending, hide(diagnose.Classes), "Waiting Unknown", "cannot be read"},
		{"classes, with an event", pending, func(w *world) {
			hide(diagnose.Classes)(w)
			w.claim.Annotations[wellknown.AnnStorageProvisioner] = driver
			w.event(w.claim, "Warning", "ProvisioningFailed", "boom")
		}, "Stuck ProvisioningFailed", "boom"},
		{"CSINodes and events", attaching, hide(diagnose.CSINodes, diagnose.Events), "Waiting InProgress", ""},
	})
}

func TestADiagnosisAsksForWhatItLacksOnlyOnce(t *testing.T) {
	w := attaching()
	w.Nodes, w.pv.Spec.CSI.ControllerPublishSecretRef = nil, &corev1.SecretReference{Namespace: "a", Name: "b"}
	node, secret := diagnose.Ref{Kind: diagnose.Nodes, Name: "n1"}, diagnose.Ref{Kind: diagnose.Secrets, Namespace: "a", Name: "b"}
	report, _ := diagnose.Explain(&w.ClusterState, theClaim())
	if diff := cmp.Diff([]diagnose.Ref{node, secret}, report.Wants); diff != "" {
		t.Error(diff)
	}
	w.Exists[secret], w.Unread[diagnose.Nodes] = true, "forbidden"
	if report, _ = diagnose.Explain(&w.ClusterState, theClaim()); len(report.Wants) > 0 {
		t.Errorf("still wants %v", report.Wants)
	}
}
