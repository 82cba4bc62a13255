package advice_test

import (
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const allRoles = "--controllers=provisioner,attacher,resizer,snapshotter"

// growing returns a claim that has been asked to grow.
func (b *bed) growing(flags ...string) *claim {
	b.sidecar(flags...)
	c, _ := b.filled()
	b.Resize(c, "2Gi")
	return c
}

// growOnNode is the kubelet's part.
func (b *bed) growOnNode(c *claim) {
	b.UpdateStatus(c, func() {
		c.Status.Capacity, c.Status.Conditions, c.Status.AllocatedResourceStatuses = c.Spec.Resources.Requests, nil, nil
	})
}

func rowsOfResizes() []row {
	changing := func(b *bed) {
		harness.NeedsAttributesClasses(b.T)
		b.sidecar(allRoles)
		c, _ := b.filled()
		b.ChangeClass(c, "gold")
	}
	return []row{
		{step: "runResizer", code: "InProgress", play: func(b *bed) (string, func()) {
			b.growing()
			return "pvc/data", b.startsSidecar("--controllers=resizer")
		}},
		{code: "ResizeFailed", play: func(b *bed) (string, func()) {
			b.refuse(testdriver.Expand, codes.Internal)
			b.growing(allRoles)
			return "pvc/data", b.Driver.Heal
		}},
		{step: "startPod", code: "WaitingForNodeResize", able: testdriver.CapNodeExpand, play: func(b *bed) (string, func()) {
			c := b.growing(allRoles)
			return "pvc/data", func() {
				b.start(b.Pod("web", b.managedNode("n1"), c))
				b.growOnNode(c)
			}
		}},
		{step: "readNodePlugin", code: "NodeResizeFailed", play: func(b *bed) (string, func()) {
			c := b.growing()
			failure := corev1.PersistentVolumeClaimCondition{Type: corev1.PersistentVolumeClaimNodeResizeError, Status: corev1.ConditionTrue}
			b.UpdateStatus(c, func() { c.Status.Conditions = append(c.Status.Conditions, failure) })
			return "pvc/data", func() { b.growOnNode(c) }
		}},
		{step: "createAttributesClass", code: "AttributesClassMissing", able: testdriver.CapModify, play: func(b *bed) (string, func()) {
			changing(b)
			return "pvc/data", func() { b.AttributesClass("gold") }
		}},
		{code: "ModifyFailed", able: testdriver.CapModify, play: func(b *bed) (string, func()) {
			b.AttributesClass("gold")
			b.refuse(testdriver.Modify, codes.Internal)
			changing(b)
			return "pvc/data", b.Driver.Heal
		}},
	}
}

// snapshot takes "monday" of the claim "data".
func (b *bed) snapshot() (*snapshotv1.VolumeSnapshot, *claim) {
	b.RunSnapshotController()
	b.sidecar(allRoles)
	c, _ := b.filled()
	return b.Snapshot("monday", c, b.SnapshotClass("daily")), c
}

func rowsOfSnapshots() []row {
	const target = "volumesnapshot/monday"
	return []row{
		{step: "runSnapshotController", code: "NoSnapshotController", play: func(b *bed) (string, func()) {
			b.InstallSnapshotCRDs()
			b.sidecar(allRoles)
			c, _ := b.filled()
			b.Snapshot("monday", c, b.SnapshotClass("daily"))
			return target + b.later(), b.RunSnapshotController
		}},
		{code: "SnapshotFailed", play: func(b *bed) (string, func()) {
			b.refuse(testdriver.CreateSnapshot, codes.Internal)
			b.snapshot()
			return target, b.Driver.Heal
		}},
		{step: "keepSnapshot", code: "SnapshotDeleteFailed", play: func(b *bed) (string, func()) {
			snapshot, _ := b.snapshot()
			b.WaitReady(snapshot)
			b.refuse(testdriver.DeleteSnapshot, codes.Internal)
			b.Delete(snapshot)
			return target, then(b.pastes(), b.isGone(snapshot), b.WaitIdle, b.Driver.Heal, b.CatchUp, func() {
				if len(b.Driver.Snapshots()) != 1 {
					b.T.Errorf("the snapshot was not kept")
				}
			})
		}},
		{step: "finishRestores", code: "WaitingForRestore", play: func(b *bed) (string, func()) {
			snapshot, _ := b.snapshot()
			b.WaitReady(snapshot)
			b.refuse(testdriver.Create, codes.Internal)
			restore := b.Claim("restore", b.NewClass("fast"), harness.RestoreOf(snapshot))
			b.WaitEvent(restore, wellknown.ReasonProvisioningFailed)
			b.Delete(snapshot)
			return target, then(b.pastes("CreateVolume failed"), b.Driver.Heal, func() { b.WaitBound(restore) })
		}},
	}
}
