package stalls_test

import (
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// cloneOfStatic returns a clone of a claim whose PV was made by hand.
func (b *bed) cloneOfStatic(class, driver string) (clone, source *claim) {
	pv := b.PV("static", func(pv *volume) { pv.Spec.StorageClassName, pv.Spec.CSI.Driver = class, driver })
	source = b.Claim("source", nil, func(c *claim) { c.Spec.StorageClassName, c.Spec.VolumeName = &class, pv.Name })
	b.WaitBound(source)
	return b.Claim("data", b.Class("fast"), harness.CloneOf(source)), source
}

// movesTo makes a copy again with a class of another driver, and waits until Kubernetes has asked that one for it.
func (b *bed) movesTo(driver string, c *claim, source func(*claim)) func() {
	return then(b.deletes(c), b.isGone(c), func() {
		theirs := b.NewClass("theirs")
		theirs.Provisioner = driver
		b.Create(theirs)
		moved := b.Claim(c.Name, theirs, source)
		b.WaitEvent(moved, "ExternalProvisioning", driver)
	})
}

const otherDriver = "other.example.com"

func hintsOfClones() []hint {
	const site = "datasource.Resolver.cloneHandle"
	return []hint{
		{site: "datasource.Resolver.Resolve", says: "Recreate the claim without a data source", other: testdriver.CapClone,
			play: func(b *bed) (harness.Object, func()) {
				source, _ := b.bound("source")
				c := b.Claim("data", b.Class("fast"), harness.CloneOf(source))
				return c, b.recreates(c)
			}},
		{site: "datasource.refuseDeleted", says: "Recreate the claim with another source",
			play: func(b *bed) (harness.Object, func()) {
				leaving, _ := b.bound("leaving", harness.Retain)
				source, _ := b.bound("source")
				b.Update(leaving, func() { leaving.Finalizers = append(leaving.Finalizers, "example.com/hold") })
				b.Delete(leaving)
				c := b.Claim("data", b.Class("fast"), harness.CloneOf(leaving))
				return c, then(b.recreates(c, harness.CloneOf(source)), func() { b.ForceDelete(leaving) })
			}},
		{site: site, says: "Only a claim with a class can be cloned",
			play: func(b *bed) (harness.Object, func()) {
				c, _ := b.cloneOfStatic("", b.DriverName)
				source, _ := b.bound("classed")
				return c, b.recreates(c, harness.CloneOf(source))
			}},
		{site: site, says: "Use a class of the source's driver",
			play: func(b *bed) (harness.Object, func()) {
				c, source := b.cloneOfStatic(b.Name("manual"), otherDriver)
				return c, b.movesTo(otherDriver, c, harness.CloneOf(source))
			}},
		{site: site, says: "with the source's volumeMode",
			play: func(b *bed) (harness.Object, func()) {
				source, _ := b.bound("source")
				c := b.Claim("data", b.Class("fast"), harness.CloneOf(source), harness.Block)
				return c, b.recreates(c, harness.CloneOf(source))
			}},
	}
}

// restoreOfEdited returns a restore of a snapshot whose content was edited. No snapshot-controller serves the two.
func (b *bed) restoreOfEdited(edit func(*content)) (*claim, *content, *snapshotv1.VolumeSnapshot) {
	handle := b.Driver.AddSnapshot(testdriver.Snapshot{})
	c, snapshot := b.owned("monday", handle, edit)
	b.UpdateStatus(c, func() {
		c.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: &handle, ReadyToUse: new(true)}
	})
	b.UpdateStatus(snapshot, func() {
		snapshot.Status = &snapshotv1.VolumeSnapshotStatus{BoundVolumeSnapshotContentName: &c.Name, ReadyToUse: new(true)}
	})
	return b.Claim("data", b.Class("fast"), harness.RestoreOf(snapshot)), c, snapshot
}

func hintsOfRestores() []hint {
	const site = "datasource.Resolver.snapshotHandle"
	return []hint{
		{site: site, says: "Repair that binding",
			play: func(b *bed) (harness.Object, func()) {
				restore, c, snapshot := b.restoreOfEdited(func(c *content) { c.Spec.VolumeSnapshotRef.UID = "of-the-backup" })
				return restore, then(func() { b.Update(c, func() { c.Spec.VolumeSnapshotRef.UID = snapshot.UID }) }, b.isBound(restore))
			}},
		{site: site, says: "Use a class of the snapshot's driver",
			play: func(b *bed) (harness.Object, func()) {
				restore, _, snapshot := b.restoreOfEdited(func(c *content) { c.Spec.Driver = otherDriver })
				return restore, b.movesTo(otherDriver, restore, harness.RestoreOf(snapshot))
			}},
		{site: "datasource.Resolver.Resolve", says: "--feature-gates=CrossNamespaceVolumeDataSource=true",
			play: func(b *bed) (harness.Object, func()) {
				c := b.Claim("data", b.Class("fast"), func(c *claim) {
					c.Spec.DataSourceRef = &corev1.TypedObjectReference{Kind: "PersistentVolumeClaim", Name: "source", Namespace: new(b.Name("other"))}
				})
				// The next hint is followed in TestASourceInAnotherNamespaceNeedsAMatchingReferenceGrant.
				return c, then(b.restartsWith("--feature-gates=CrossNamespaceVolumeDataSource=true"), func() {
					b.WaitEvent(c, "ProvisioningFailed", "ReferenceGrant")
				})
			}},
	}
}
