package diagnose

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const binder = "kube-controller-manager"

func (w *walk) held(verdict Verdict, what, finalizer, owner, until string, fix advice) {
	w.find(verdict, "Finalizer",
		fmt.Sprintf("The finalizer %s holds the %s. It belongs to %s, which removes it %s.", finalizer, what, owner, until), fix)
}

// overdue is the verdict for a finalizer whose owner has no reason to keep it.
func (w *walk) overdue(o metav1.Object) Verdict {
	if w.Now.Sub(o.GetDeletionTimestamp().Time) < patience {
		return Waiting
	}
	return Stuck
}

func (w *walk) claimFinalizers(c *corev1.PersistentVolumeClaim) {
	defer w.protect(w.keepsClaimsData(c))()
	for _, finalizer := range c.Finalizers {
		switch finalizer {
		case "kubernetes.io/pvc-protection":
			// Even a finished pod holds its claim, if it was ever scheduled.
			users := podNames(slices.DeleteFunc(slices.Clone(w.users[claimRef(c)]), func(p *corev1.Pod) bool { return p.Spec.NodeName == "" }))
			if users != "" {
				w.held(Stuck, "claim", finalizer, binder, "once no pod uses the claim", deletePods.with(users))
			} else {
				w.held(w.overdue(c), "claim", finalizer, binder, "once no pod uses the claim", checkBinder.with())
			}
		case wellknown.FinalizerCloneSource:
			w.held(w.overdue(c), "claim", finalizer, "the provisioner", "once no Pending claim is being cloned from this one", finishClones.with())
		case "snapshot.storage.kubernetes.io/pvc-as-source-protection":
			w.held(w.overdue(c), "claim", finalizer, "snapshot-controller", "once the claim's snapshots are ready",
				finishSnapshot.with(c.Namespace))
		default:
			w.foreignFinalizer(c, "claim", finalizer)
		}
	}
}

func (w *walk) volumeFinalizers(pv *corev1.PersistentVolume) {
	driver := volumeDriver(pv)
	for _, finalizer := range pv.Finalizers {
		switch {
		case finalizer == "kubernetes.io/pv-protection", finalizer == "kubernetes.io/pv-controller":
			w.held(w.overdue(pv), "PV", finalizer, binder, "once the PV is not in use", checkBinder.with())
		case finalizer == wellknown.FinalizerProvisioner:
			w.held(Waiting, "PV", finalizer, "the provisioner of "+driver,
				"once the volume is deleted or retained. Removing it by hand leaks the volume", advice{})
			if !cluster.IsTrashed(pv) && pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
				w.controller(wellknown.RoleProvisioner, driver, statement{})
			}
		case strings.HasPrefix(finalizer, "external-attacher/") && len(w.attachments[pv.Name]) > 0:
			w.held(Waiting, "PV", finalizer, "the attacher of "+driver, "once the volume is detached from "+w.attachedNodes(pv), advice{})
		case strings.HasPrefix(finalizer, "external-attacher/"):
			w.held(w.overdue(pv), "PV", finalizer, "the attacher of "+driver, "once no attachment names the PV", checkAttacher.with())
			w.controller(wellknown.RoleAttacher, driver, statement{})
		default:
			w.foreignFinalizer(pv, "PV", finalizer)
		}
	}
}

// foreignFinalizer names an unknown finalizer's owner by the field manager that wrote it.
func (w *walk) foreignFinalizer(o metav1.Object, what, finalizer string) {
	manager := ""
	for _, entry := range o.GetManagedFields() {
		if entry.FieldsV1 != nil && strings.Contains(entry.FieldsV1.String(), `"v:\"`+finalizer+`\""`) {
			manager = entry.Manager
		}
	}
	domain, _, _ := strings.Cut(finalizer, "/")
	owner := "a controller of " + domain
	if manager != "" {
		owner += " (written by " + manager + ")"
	}
	if finalizer == metav1.FinalizerDeleteDependents || finalizer == metav1.FinalizerOrphanDependents {
		owner = binder
	}
	w.held(w.overdue(o), what, finalizer, owner, "when its clean-up is done", checkOwner.with())
}
