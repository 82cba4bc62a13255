package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// claim diagnoses a claim for the given pods that use it.
func (w *walk) claim(c *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	name := c.Namespace + "/" + c.Name
	switch {
	case c.DeletionTimestamp != nil:
		w.step("claim", name, "Terminating for %s", w.age(c.DeletionTimestamp.Time))
		w.claimFinalizers(c)
	case c.Status.Phase == corev1.ClaimPending:
		w.step("claim", name, "Pending for %s", w.age(c.CreationTimestamp.Time))
	default:
		w.step("claim", name, "%s", c.Status.Phase)
	}
	if c.Spec.VolumeName != "" {
		w.namedVolume(c, pods)
	} else if c.DeletionTimestamp == nil {
		if class := w.class(c); class != nil {
			w.provisioning(c, class, pods)
		}
	}
	w.warnings(c)
	w.health(c)
}

func (w *walk) namedVolume(c *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	pv, gone := lookUp(w.view, w.volumes, c.Spec.VolumeName, Ref{Kind: Volumes, Name: c.Spec.VolumeName})
	switch {
	case gone:
		w.find(Stuck, "VolumeMissing", fmt.Sprintf("The claim's PV %s does not exist.", c.Spec.VolumeName),
			recreateVolume.with())
	case pv != nil && pv.Spec.ClaimRef != nil && !volume.IsVolumeBoundToClaim(pv, c):
		w.volumeStep(pv)
		fix := chooseOtherVolume.with()
		if cluster.IsTrashed(pv) {
			fix = makeWayForRestore.with(c.Name, c.Namespace, pv.Name)
		}
		ref := pv.Spec.ClaimRef
		why := fmt.Sprintf("The PV %s is reserved for another claim, %s/%s with UID %s.",
			pv.Name, ref.Namespace, ref.Name, cmp.Or(ref.UID, "unset"))
		w.find(Stuck, "VolumeTaken", why, fix)
	case c.Status.Phase == corev1.ClaimPending:
		if e := w.latest(c, "VolumeMismatch", "FailedBinding"); e != nil {
			w.find(Stuck, "VolumeMismatch", sentence(e.Message), matchVolume.with())
		} else {
			w.find(Waiting, "InProgress", fmt.Sprintf("kube-controller-manager has yet to bind the claim to %s.", c.Spec.VolumeName), advice{})
		}
	case pv != nil && !w.lostNode(c, pv):
		w.volume(pv, pods)
	}
	if c.Status.Phase == corev1.ClaimBound && !w.read(Volumes, Attachments) {
		w.hearsay(c, pods)
	}
	if c.Status.Phase == corev1.ClaimBound && c.DeletionTimestamp == nil {
		w.growth(c)
		w.classChange(c)
	}
}

// hearsay is for a tenant, who may read neither PVs nor attachments: it goes by the events in the namespace.
func (w *walk) hearsay(c *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	for _, pod := range pods {
		if !awaitsVolumes(pod) {
			continue
		}
		own := w.latest(c, wellknown.ReasonAttachFailed, wellknown.ReasonAttachSucceeded)
		if own != nil && own.Type == corev1.EventTypeWarning {
			w.quote("AttachFailed", "Attaching failed", statementOf(own))
			continue
		}
		e := w.latest(pod, "FailedAttachVolume", "SuccessfulAttachVolume", "FailedMount", "FailedMapVolume")
		if e != nil && e.Type == corev1.EventTypeWarning && strings.Contains(e.Message, c.Spec.VolumeName) {
			w.find(Stuck, "MountFailed", sentence(e.Message), askAdministrator.with())
		}
	}
}

// class returns the class that will provision a claim, or reports why none will.
func (w *walk) class(c *corev1.PersistentVolumeClaim) *storagev1.StorageClass {
	name := volume.GetPersistentVolumeClaimClass(c)
	class := w.classes[name]
	all := slices.Sorted(maps.Keys(w.classes))
	switch {
	case name == "" && c.Spec.StorageClassName == nil:
		w.find(Stuck, "NoClass", "The claim names no class, and the cluster has no default one.", nameAClass.with(cmp.Or(names(all), "none")))
	case name == "":
		w.staticOnly(`The claim's storageClassName is ""`)
	case class == nil && !w.read(Classes):
		// The claim's own annotation and events still tell much.
		if driver := requestedDriver(c); driver != "" {
			w.creation(c, driver, nil)
		} else {
			w.find(Waiting, "Unknown", fmt.Sprintf("The claim waits for class %s, which cannot be read.", name), askAdministrator.with())
		}
	case class == nil:
		fix := createClass.with(cmp.Or(names(all), "none"))
		if near := nearest(name, all); near != "" {
			fix = correctClassName.with(near)
		}
		w.find(Stuck, "ClassMissing", fmt.Sprintf("The StorageClass %q does not exist.", name), fix)
	default:
		w.step("class", name, "provisioner %s, %s", class.Provisioner, ptr.Deref(class.VolumeBindingMode, storagev1.VolumeBindingImmediate))
		if class.Provisioner == volume.NotSupportedProvisioner {
			w.staticOnly(fmt.Sprintf("The class %s has no provisioner", name))
		} else if translate.Paused(class) {
			w.staticOnly(fmt.Sprintf(`The class %s sets %s to "false"`, name, wellknown.ClassProvisioning))
		} else {
			return class
		}
	}
	return nil
}

func (w *walk) staticOnly(because string) {
	w.find(Waiting, "WaitingForStaticVolume", because+", so the claim can only bind to an existing PV.", createStaticVolume.with())
}

func requestedDriver(c *corev1.PersistentVolumeClaim) string {
	return cmp.Or(c.Annotations[wellknown.AnnMigratedTo], c.Annotations[wellknown.AnnStorageProvisioner],
		c.Annotations[wellknown.AnnBetaStorageProvisioner])
}

func (w *walk) provisioning(c *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pods []*corev1.Pod) {
	driver := cmp.Or(c.Annotations[wellknown.AnnMigratedTo], class.Provisioner)
	node := c.Annotations[wellknown.AnnSelectedNode]
	late := translate.BindsLate(class) && node == ""
	switch {
	case w.unknownProvisioner(c, class.Name, driver, late):
	case late:
		w.firstConsumer(class, pods)
	case node != "" && slices.Contains(w.drivers, driver) && w.unusableNode(node, driver):
	default:
		w.creation(c, driver, translate.CreationSecret(class, c))
	}
}

// unknownProvisioner reports a class whose provisioner has left no trace in the cluster.
func (w *walk) unknownProvisioner(c *corev1.PersistentVolumeClaim, class, driver string, late bool) bool {
	if slices.Contains(w.drivers, driver) || w.leader(wellknown.RoleProvisioner, driver) != nil || w.provisionerEvent(c) != nil ||
		!w.read(CSIDrivers) {
		return false
	}
	why := fmt.Sprintf("The class %s names the provisioner %q, but no driver of that name is installed.", class, driver)
	if near := nearest(driver, w.drivers); near != "" {
		w.find(Stuck, "ProvisionerUnknown", why, correctProvisioner.with(near))
		return true
	}
	// A provisioner that is no CSI driver shows itself only by answering.
	if late || w.Now.Sub(c.CreationTimestamp.Time) < patience || !w.read(CSINodes, Events) {
		return false
	}
	w.find(Stuck, "ProvisionerUnknown", why, installProvisioner.with(cmp.Or(names(w.drivers), "none")))
	return true
}

func (w *walk) firstConsumer(class *storagev1.StorageClass, pods []*corev1.Pod) {
	why := fmt.Sprintf("The class %s creates a volume only once a pod that uses the claim is scheduled.", class.Name)
	if len(pods) == 0 {
		w.find(Waiting, "WaitingForConsumer", why, createConsumer.with())
	}
	for _, pod := range pods {
		if pod.Spec.NodeName != "" {
			w.find(Stuck, "SchedulerBypassed", fmt.Sprintf("%s The pod %s sets nodeName, so the scheduler never sees it.", why, pod.Name),
				useNodeSelector.with())
		} else if !w.unschedulable(pod) {
			w.find(Waiting, "WaitingForConsumer", fmt.Sprintf("%s The scheduler has yet to place pod %s.", why, pod.Name), advice{})
		}
	}
}

// provisionerEvent is the provisioner's latest word on a claim.
func (v *view) provisionerEvent(c *corev1.PersistentVolumeClaim) *corev1.Event {
	latest := v.latest(c, wellknown.ReasonProvisioning, wellknown.ReasonProvisioningFailed, wellknown.ReasonProvisioningSucceeded)
	// A try that is under way does not undo the last failure.
	failed := v.latest(c, wellknown.ReasonProvisioningFailed)
	if failed != nil && latest.Reason == wellknown.ReasonProvisioning &&
		!fromOutrigger(latest) {
		return failed
	}
	return latest
}

// creation diagnoses a claim that its provisioner should be working on.
func (w *walk) creation(c *corev1.PersistentVolumeClaim, driver string, secret *corev1.SecretReference) {
	e := w.provisionerEvent(c)
	if e != nil && w.Now.Sub(when(e)) > patience {
		// Backoff and upstream's spam filter both leave old words standing.
		w.step("event", e.Reason, "last seen %s ago", w.age(when(e)))
	}
	down := w.controller(wellknown.RoleProvisioner, driver, statementOf(e))
	open := w.records(func(r Record) bool { return r.ClaimUID == c.UID })
	switch {
	case w.missingSecret(secret, "create the volume"), down:
	case w.quote("ProvisioningFailed", "Creating the volume failed", statementOf(e)):
	case open > 0:
		w.find(Waiting, "InProgress", driver+" is creating the volume.", advice{})
	case !w.damagedJournal(driver):
		// Under late binding the wait began with kube-controller-manager's request, not with the claim.
		since := c.CreationTimestamp.Time
		if asked := w.latest(c, "ExternalProvisioning"); asked != nil && asked.FirstTimestamp.After(since) {
			since = asked.FirstTimestamp.Time
		}
		w.silence(since, "create the volume", driver)
	}
}

// deletedClaim looks for what a claim that is gone has left behind.
func (w *walk) deletedClaim(claim Ref) {
	for i := range w.Volumes {
		if pv := &w.Volumes[i]; boundClaim(pv) == claim && pv.Spec.ClaimRef.UID != "" {
			w.step("claim", claim.Namespace+"/"+claim.Name, "deleted")
			w.volume(pv, nil)
		}
	}
	if w.records(func(r Record) bool { return r.Claim == claim.Namespace+"/"+claim.Name }) > 0 {
		w.find(Waiting, "RecordOpen", "The claim is gone, but the driver may have made a volume for it. "+
			"Outrigger is finding out. It deletes such a volume if that is certainly safe, and otherwise retains it.", advice{})
	}
}
