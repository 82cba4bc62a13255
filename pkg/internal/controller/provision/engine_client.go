package provision

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// engineClient routes the library's writes to PVs through Outrigger's steps, which
// add the preconditions and the journal's order of writes. A failure goes into the
// job and the library hears of success, or it would retry on its own.
type engineClient struct {
	kubernetes.Interface
	engine *engine
}

func (c engineClient) CoreV1() typedcorev1.CoreV1Interface {
	return engineCore{c.Interface.CoreV1(), c.engine}
}

type engineCore struct {
	typedcorev1.CoreV1Interface
	engine *engine
}

func (c engineCore) PersistentVolumes() typedcorev1.PersistentVolumeInterface {
	return engineVolumes{engine: c.engine}
}

type engineVolumes struct {
	typedcorev1.PersistentVolumeInterface
	engine *engine
}

func (v engineVolumes) Create(_ context.Context, pv *corev1.PersistentVolume, _ metav1.CreateOptions) (*corev1.PersistentVolume, error) {
	j := v.engine.running(claimKey + string(pv.Spec.ClaimRef.UID))
	j.step(func() error { return v.engine.steps.savePV(j.ctx, pv) })
	return pv, nil
}

func (v engineVolumes) Delete(_ context.Context, name string, _ metav1.DeleteOptions) error {
	j := v.engine.running(volumeKey + name)
	j.step(func() error { return v.engine.steps.deletePV(j.ctx, j.pv) })
	return nil
}

// Patch is only ever the library adding its finalizer to a PV that lacks it, or the reverse.
func (v engineVolumes) Patch(_ context.Context, name string, _ types.PatchType, _ []byte, _ metav1.PatchOptions, _ ...string) (*corev1.PersistentVolume, error) {
	j := v.engine.running(volumeKey + name)
	j.step(func() error {
		pv, err := v.engine.steps.setFinalizer(j.ctx, j.pv, !slices.Contains(j.pv.Finalizers, wellknown.FinalizerProvisioner))
		if pv != nil {
			j.pv = pv
		}
		return err
	})
	return j.pv, nil
}
