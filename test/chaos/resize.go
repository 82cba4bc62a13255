package main

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

const (
	countExpansions = "expansions"
	countChanges    = "changes of the attributes class"

	grownSize = "2Gi"
	tier      = "gold"
)

// resize gives the resizer its work, all at once.
func (l *life) resize() error {
	awaitLabel, err := l.relabel()
	if err != nil {
		return err
	}
	if err := l.growOrChange(); err != nil {
		return err
	}
	return awaitLabel()
}

// growOrChange may grow the claim, change its attributes class, or do both in one edit. It does not always wait for the result.
func (l *life) growOrChange() error {
	grows, changes, waits := l.chance(0.12), l.chance(0.08), l.chance(0.7)
	changes = changes && harness.HasAttributesClasses()
	if !grows && !changes {
		return nil
	}
	size, class := l.claim.Spec.Resources.Requests.Storage().String(), "null"
	if grows {
		size = grownSize
		l.report.add(countExpansions, 1)
	}
	if changes {
		class = fmt.Sprintf("%q", l.s.Name(tier))
		l.report.add(countChanges, 1)
	}
	if grows && !waits {
		l.halfGrown.Store(l.handle(), true)
	}
	patch := fmt.Appendf(nil, `{"spec":{"resources":{"requests":{"storage":%q}},"volumeAttributesClassName":%s}}`, size, class)
	claims := l.s.Client.CoreV1().PersistentVolumeClaims(l.s.Namespace)
	edited, err := claims.Patch(l.ctx, l.claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil || !waits {
		return err
	}
	return l.awaitResized(resource.MustParse(size), ptr.Deref(edited.Spec.VolumeAttributesClassName, ""))
}

func (l *life) awaitResized(size resource.Quantity, class string) error {
	_, err := l.claims.Await(l.ctx, l.claim.Name, func(claim *corev1.PersistentVolumeClaim) bool {
		return claim.Status.Capacity.Storage().Equal(size) && ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, "") == class
	})
	if err != nil {
		return fmt.Errorf("resize: %w", err)
	}
	volume, _ := l.s.Driver.Volume(l.handle())
	if volume.Bytes < size.Value() || class != "" && volume.MutableParameters["tier"] != tier {
		l.report.problem(unsafe, "%s counts as %s of class %q, but has %d bytes and %v",
			l.handle(), &size, class, volume.Bytes, volume.MutableParameters)
	}
	return nil
}
