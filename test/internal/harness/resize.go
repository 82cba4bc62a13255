package harness

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Expandable lets the claims of a class grow.
func Expandable(c *storagev1.StorageClass) { c.AllowVolumeExpansion = new(true) }

// Resize changes a claim's request.
func (s *Scenario) Resize(claim *corev1.PersistentVolumeClaim, size string) {
	s.T.Helper()
	s.Update(claim, func() { Size(size)(claim) })
}

// WaitCapacity waits until a claim has a size.
func (s *Scenario) WaitCapacity(claim *corev1.PersistentVolumeClaim, size string) {
	s.T.Helper()
	s.WaitFor(claim, "to have "+size, func() bool { return claim.Status.Capacity.Storage().Equal(resource.MustParse(size)) })
}

const attributesClassesSince = "1.34"

// HasAttributesClasses reports whether their API is served in v1.
func HasAttributesClasses() bool { return Since(attributesClassesSince) }

// NeedsAttributesClasses is [Needs] for their API in v1. The helpers below call it.
func NeedsAttributesClasses(t T) {
	t.Helper()
	Needs(t, attributesClassesSince, "VolumeAttributesClasses in v1")
}

// AttributesClass creates a VolumeAttributesClass of the driver, named s.Name(name), with the one parameter tier=name.
func (s *Scenario) AttributesClass(name string) *storagev1.VolumeAttributesClass {
	s.T.Helper()
	NeedsAttributesClasses(s.T)
	return created(s, &storagev1.VolumeAttributesClass{
		ObjectMeta: s.clusterMeta(s.Name(name)), DriverName: s.DriverName, Parameters: map[string]string{"tier": name},
	})
}

// ChangeClass makes a claim ask for the VolumeAttributesClass s.Name(name).
func (s *Scenario) ChangeClass(claim *corev1.PersistentVolumeClaim, name string) {
	s.T.Helper()
	NeedsAttributesClasses(s.T)
	s.Update(claim, func() { claim.Spec.VolumeAttributesClassName = new(s.Name(name)) })
}

// WaitClass waits until a claim has that class, and no change is under way.
func (s *Scenario) WaitClass(claim *corev1.PersistentVolumeClaim, name string) {
	s.T.Helper()
	s.WaitFor(claim, "to have class "+name, func() bool {
		current := claim.Status.CurrentVolumeAttributesClassName
		return current != nil && *current == s.Name(name) && claim.Status.ModifyVolumeStatus == nil
	})
}
