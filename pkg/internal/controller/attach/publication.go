package attach

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// errNothingPublished means that an attachment is a copy, and that its PV or its node does not exist in this cluster.
var errNothingPublished = errors.New("nothing was published for it here")

// publication is a volume on a machine: what a publish makes, and what an unpublish names.
type publication struct {
	handle, nodeID string
	secret         *corev1.SecretReference
	migrated       bool
}

// publication is that of a volume as it is now, whose spec is nil if it is gone, and has no CSI source if it is untranslated.
func (v volume) publication(nodeID string) publication {
	if v.spec == nil || v.spec.CSI == nil {
		return publication{nodeID: nodeID}
	}
	return publication{handle: v.spec.CSI.VolumeHandle, nodeID: nodeID, secret: v.spec.CSI.ControllerPublishSecretRef, migrated: v.migrated}
}

// planOf describes a call that makes or undoes an attachment's publication.
func planOf(c *cluster.Cluster, op driver.Op, va *storagev1.VolumeAttachment, p publication) call.Plan {
	pv := volumeOf(c, va)
	plan := call.Plan{Op: op, Tenant: cluster.NamespaceOf(pv), Class: cluster.ClassNameOf(pv), Subject: p.nodeID, Secret: p.secret}
	if op == driver.OpUnpublish {
		plan.Purpose = call.CleanUp
	}
	return plan
}

// annotatedPublication is what an attachment's annotations say was published.
func annotatedPublication(va *storagev1.VolumeAttachment) publication {
	p := publication{handle: va.Annotations[wellknown.AnnVolumeHandle], nodeID: va.Annotations[wellknown.AnnNodeID]}
	if namespace, name, found := strings.Cut(va.Annotations[wellknown.AnnPublishSecret], "/"); found {
		p.secret = &corev1.SecretReference{Namespace: namespace, Name: name}
	}
	return p
}

// ownPublication is annotatedPublication, unless the annotations were copied from another attachment.
func ownPublication(c *cluster.Cluster, va *storagev1.VolumeAttachment) publication {
	if c.HasCopiedAnnotations(va) {
		return publication{}
	}
	return annotatedPublication(va)
}

// annotationsOf is the patch that stores a publication on its attachment.
func annotationsOf(c *cluster.Cluster, va *storagev1.VolumeAttachment, p publication) map[string]*string {
	annotations := map[string]*string{
		wellknown.AnnAttachmentUID: new(string(va.UID)),
		wellknown.AnnNodeID:        &p.nodeID,
		wellknown.AnnVolumeHandle:  &p.handle,
		wellknown.AnnPublishSecret: nil,
		wellknown.AnnMachine:       nil,
	}
	if p.secret != nil {
		annotations[wellknown.AnnPublishSecret] = new(cache.Key(p.secret.Namespace, p.secret.Name))
	}
	if machine := machineOf(c, va.Spec.NodeName); machine != "" {
		annotations[wellknown.AnnMachine] = &machine
	}
	return annotations
}

// replaces reports whether p names another volume or machine than old, which may be blank in part.
func (p publication) replaces(old publication) bool {
	otherMachine := old.nodeID != "" && old.nodeID != p.nodeID
	otherVolume := old.handle != "" && old.handle != p.handle
	return otherMachine || otherVolume
}

// describeOld names a publication by what sets it apart from the one that replaces it.
func describeOld(old, now publication) string {
	if old.handle != "" && old.handle != now.handle {
		return fmt.Sprintf("the PV's handle was %s, and that volume", old.handle)
	}
	return fmt.Sprintf("the node's ID was %s, and the volume that is attached to that ID", old.nodeID)
}

// choosePublication goes by an attachment's own annotations, and then by its volume as it is now. It leaves blank what neither tells.
func choosePublication(va *storagev1.VolumeAttachment, v volume) publication {
	present, annotated := v.publication(""), annotatedPublication(va)
	switch {
	case cluster.AnnotationsAreCopied(va, present.handle):
		return present
	case annotated.handle == "" || annotated.handle == present.handle:
		return v.publication(annotated.nodeID)
	default:
		return annotated
	}
}

// publicationOf returns the publication that an attachment stands for.
func publicationOf(ctx context.Context, c *cluster.Cluster, va *storagev1.VolumeAttachment) (publication, error) {
	v, volumeErr := resolve(ctx, c, va)
	volumeIsGone := errors.Is(volumeErr, errNoVolume)
	// Annotations without a UID count only if the PV is known to be gone, or to agree.
	provedOwn := va.Annotations[wellknown.AnnAttachmentUID] == string(va.UID) && annotatedPublication(va).handle != ""
	if volumeErr != nil && !volumeIsGone && !provedOwn {
		return publication{}, volumeErr
	}
	copied, err := isCopy(ctx, c, va)
	switch {
	case err != nil:
		return publication{}, err
	case copied && volumeIsGone:
		return publication{}, fmt.Errorf("%w: %w", errNothingPublished, volumeErr)
	case copied:
		return publicationOfCopy(ctx, c, va, v)
	}
	p := choosePublication(va, v)
	if p.handle == "" {
		return publication{}, volumeErr
	}
	if p.nodeID == "" {
		p.nodeID, err = presentNodeID(ctx, c, va.Spec.NodeName)
	}
	return p, err
}

// publicationOfCopy goes by this cluster alone, where another attacher may have served the copy.
func publicationOfCopy(ctx context.Context, c *cluster.Cluster, va *storagev1.VolumeAttachment, v volume) (publication, error) {
	if err := checkNodeOfCopy(c, va); err != nil {
		return publication{}, fmt.Errorf("%w: %w", errNothingPublished, err)
	}
	nodeID, err := presentNodeID(ctx, c, va.Spec.NodeName)
	if errors.Is(err, errUnregistered) {
		return publication{}, fmt.Errorf("%w: %w", errNothingPublished, err)
	}
	return v.publication(nodeID), err
}

// nodeHasOtherID reports whether the driver now knows an attachment's node by another ID than the publication's.
func nodeHasOtherID(c *cluster.Cluster, va *storagev1.VolumeAttachment, p publication) bool {
	present := cachedNodeID(c, va.Spec.NodeName)
	return present != "" && present != p.nodeID
}

// keepSecrets keeps the Secret that detaching each attachment would need.
func keepSecrets(c *cluster.Cluster, in setting) {
	cluster.KeepSecrets(c, c.Attachments, func(va *storagev1.VolumeAttachment) *corev1.SecretReference {
		if !in.publishes || !in.covers(va) || !in.hasFinalizer(va) {
			return nil
		}
		return choosePublication(va, volume{spec: specOf(c, va)}).secret
	})
}

// An attachment from a backup has the original's annotations. A detach that went by those would take the volume from
// a pod in another cluster.

// isCopy reports whether an attachment's annotations were written on another object.
// It misses the copy of one that never had a UID recorded, if a tool that leaves no mark has restored its status too.
func isCopy(ctx context.Context, c *cluster.Cluster, va *storagev1.VolumeAttachment) (bool, error) {
	if c.HasCopiedAnnotations(va) {
		return true, nil
	}
	// Creating an object drops its status, so "attached" is taken for an attacher's word.
	unproved := va.Annotations[wellknown.AnnAttachmentUID] == "" && !va.Status.Attached
	if !unproved || va.Annotations[wellknown.AnnNodeID] == "" || namesItsNode(c, va) {
		return false, nil
	}
	// The cache has no managed fields.
	live, err := c.Client.StorageV1().VolumeAttachments().Get(ctx, va.Name, metav1.GetOptions{})
	if err != nil {
		return false, fmt.Errorf("cannot tell whether the attachment is a copy: %w", err)
	}
	return wasCreatedAnnotated(live), nil
}

// wasCreatedAnnotated is the sign of a copy that needs no mark. Kubernetes writes an attachment's spec, and an attacher its node ID.
func wasCreatedAnnotated(va *storagev1.VolumeAttachment) bool {
	return slices.ContainsFunc(va.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		owns := func(field string) bool {
			return entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(`"f:`+field+`"`))
		}
		return owns("nodeName") && owns(wellknown.AnnNodeID)
	})
}

// namesItsNode reports whether the annotated node ID is that of a machine in this cluster.
func namesItsNode(c *cluster.Cluster, va *storagev1.VolumeAttachment) bool {
	annotated := va.Annotations[wellknown.AnnNodeID]
	return annotated != "" && annotated == cachedNodeID(c, va.Spec.NodeName) && nodeIsHere(c, va.Spec.NodeName)
}

// nodeIsHere is false for a node whose CSINode came from a backup too, with the ID of the other cluster's machine.
func nodeIsHere(c *cluster.Cluster, name string) bool {
	if c.Nodes != nil {
		return c.Nodes.Get(name) != nil
	}
	registration := c.CSINodes.Get(name)
	return registration == nil || !cluster.IsRestored(registration)
}

// checkNodeOfCopy keeps a copy from being published to the original's machine, which its deletion would then detach.
func checkNodeOfCopy(c *cluster.Cluster, va *storagev1.VolumeAttachment) error {
	if nodeIsHere(c, va.Spec.NodeName) {
		return nil
	}
	return queue.Retryf("the attachment is a copy, and that node is not in this cluster").
		WithHint("Delete the attachment, which detaches nothing; Kubernetes makes the ones that it needs").
		WakeOn(topicNode(va.Spec.NodeName))
}

// letGoOfCopy warns unless a UID proves the copy, since a backup tool can also put its mark on an original.
func (e *events) letGoOfCopy(ctx context.Context, va *storagev1.VolumeAttachment, cause error) {
	klog.FromContext(ctx).Info("Letting go of a copied attachment without a call", "attachment", va.Name, "reason", cause.Error())
	if nodeID := va.Annotations[wellknown.AnnNodeID]; nodeID != "" && va.Annotations[wellknown.AnnAttachmentUID] == "" {
		e.warn(va, wellknown.ReasonDetachSkipped, fmt.Sprintf(
			"Attachment %s was restored from a backup, so its volume is not detached from %s, where the original may be in use.",
			va.Name, report.Clean(nodeID, 128)))
	}
}

// adopter completes the annotations of an attachment that upstream or an earlier release attached, so that a later
// copy of it can be told from it. They are what the PV and the node of this cluster say anyway.
type adopter struct {
	cluster *cluster.Cluster
	setting setting
}

func (a adopter) needs(va *storagev1.VolumeAttachment) bool {
	if va == nil || !a.setting.publishes || !a.setting.covers(va) {
		return false
	}
	if !va.Status.Attached || va.DeletionTimestamp != nil || !a.setting.hasFinalizer(va) {
		return false
	}
	isOwn := va.Annotations[wellknown.AnnAttachmentUID] == string(va.UID)
	lacksMachine := va.Annotations[wellknown.AnnMachine] == "" && machineOf(a.cluster, va.Spec.NodeName) != ""
	return (!isOwn || lacksMachine) && namesItsNode(a.cluster, va)
}

func (a adopter) adopt(ctx context.Context, name string) error {
	va := a.cluster.Attachments.Get(name)
	if !a.needs(va) || a.cluster.AttachmentHandle(va) == "" {
		return nil
	}
	v, err := resolve(ctx, a.cluster, va)
	if err != nil {
		return nil // its detach reports what is wrong with the PV, and the next resync looks again.
	}
	p := v.publication(va.Annotations[wellknown.AnnNodeID])
	if annotated := va.Annotations[wellknown.AnnVolumeHandle]; annotated != "" && annotated != p.handle {
		return nil
	}
	annotations := annotationsOf(a.cluster, va, p)
	if a.cluster.HasCopiedAnnotations(va) {
		annotations[wellknown.AnnForceDetach] = nil // it was meant for the original
	}
	_, err = a.cluster.PatchAttachment(ctx, va, cluster.Metadata{ResourceVersion: va.ResourceVersion, Annotations: annotations})
	return cluster.IgnoreNotFound(err)
}
