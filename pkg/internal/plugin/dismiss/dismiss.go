// Package dismiss asks a sidecar to give up a journal's record or a snapshot's doubt. The sidecar does that itself, with its Warning.
package dismiss

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Finder looks through a cluster.
type Finder struct {
	Client  kubernetes.Interface
	Dynamic dynamic.Interface
}

// Doubt is something that a sidecar keeps asking its driver about.
type Doubt struct {
	// Risk says what giving it up can leave behind.
	Risk string

	// objects and name are what gets the annotation, and value is what is added to that.
	objects     dynamic.ResourceInterface
	name, value string
	// open returns the values that are still of use on that object.
	open func(*unstructured.Unstructured) []string
}

// Find returns the doubt of a name: a volume's, a vanished attachment's UID, or a content's. It refuses one that somebody still waits for.
func (f Finder) Find(ctx context.Context, name string) (*Doubt, error) {
	var unread error
	for _, find := range []func(context.Context, string) (*Doubt, error){f.inConfigMaps, f.inLeases, f.inContents} {
		doubt, err := find(ctx, name)
		if apierrors.IsForbidden(err) {
			unread = errors.Join(unread, err)
		} else if doubt != nil || err != nil {
			return doubt, err
		}
	}
	return nil, errors.Join(fmt.Errorf("no unfinished volume, detach or snapshot content is named %q; it may have ended already. "+
		"The message that tells of the wait has the name", name), unread)
}

func (f Finder) inConfigMaps(ctx context.Context, name string) (*Doubt, error) {
	return f.inJournals(ctx, corev1.SchemeGroupVersion.WithResource("configmaps"), name, recordsOf(journal.Read))
}

func (f Finder) inLeases(ctx context.Context, name string) (*Doubt, error) {
	return f.inJournals(ctx, coordinationv1.SchemeGroupVersion.WithResource("leases"), name, recordsOf(journal.ReadLease))
}

// recordsOf finds none in a journal that is damaged.
func recordsOf[T any](read func(*T) ([]journal.Record, error)) func(*unstructured.Unstructured) []journal.Record {
	return func(object *unstructured.Unstructured) []journal.Record {
		typed := new(T)
		if runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed) != nil {
			return nil
		}
		records, _ := read(typed)
		return records
	}
}

func (f Finder) inJournals(
	ctx context.Context, resource schema.GroupVersionResource, name string, read func(*unstructured.Unstructured) []journal.Record,
) (*Doubt, error) {
	list, err := f.Dynamic.Resource(resource).List(ctx, metav1.ListOptions{LabelSelector: wellknown.LabelJournal})
	if err != nil {
		return nil, err
	}
	openIDs := func(object *unstructured.Unstructured) (ids []string) {
		for _, record := range read(object) {
			ids = append(ids, record.ID)
		}
		return ids
	}
	for _, object := range list.Items {
		records := read(&object)
		i := slices.IndexFunc(records, func(record journal.Record) bool { return record.Name == name })
		if i < 0 {
			continue
		}
		doubt := &Doubt{objects: f.Dynamic.Resource(resource).Namespace(object.GetNamespace()), name: object.GetName()}
		doubt.value, doubt.open = records[i].ID, openIDs
		if object.GetLabels()[wellknown.LabelJournal] == wellknown.RoleAttacher {
			doubt.Risk, err = f.checkAttachment(ctx, records[i])
		} else {
			doubt.Risk, err = f.checkVolume(ctx, records[i], records)
		}
		return doubt, err
	}
	return nil, nil
}

func (f Finder) checkVolume(ctx context.Context, record journal.Record, all []journal.Record) (risk string, _ error) {
	claim, err := f.Client.CoreV1().PersistentVolumeClaims(record.Claim.Namespace).Get(ctx, record.Claim.Name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return "", err
	}
	waits := err == nil && claim.UID == record.Claim.UID && claim.Spec.VolumeName == "" && claim.DeletionTimestamp == nil
	isLater := func(other journal.Record) bool {
		return other.Claim == record.Claim && other.Opened.After(record.Opened)
	}
	if waits && !slices.ContainsFunc(all, isLater) {
		return "", fmt.Errorf("claim %s/%s still waits for volume %s; delete that claim first", claim.Namespace, claim.Name, record.Name)
	}
	return fmt.Sprintf("The backend may hold volume %s of claim %s/%s, and Outrigger would no longer look for it.",
		record.Name, record.Claim.Namespace, record.Claim.Name), nil
}

func (f Finder) checkAttachment(ctx context.Context, record journal.Record) (risk string, _ error) {
	var payload struct{ Attachment, Handle, Node string }
	if err := json.Unmarshal(record.Payload, &payload); err != nil {
		return "", fmt.Errorf("the record cannot be read: %w", err)
	}
	va, err := f.Client.StorageV1().VolumeAttachments().Get(ctx, payload.Attachment, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return "", err
	}
	if err == nil && va.UID == types.UID(record.Name) {
		return "", fmt.Errorf("VolumeAttachment %s still exists, so there is nothing to give up", va.Name)
	}
	return fmt.Sprintf("Volume %s may still be attached to node %s, and Outrigger would no longer detach it.",
		payload.Handle, payload.Node), nil
}

func (f Finder) inContents(ctx context.Context, name string) (*Doubt, error) {
	const singles, groups = "snapshot.storage.k8s.io", "groupsnapshot.storage.k8s.io"
	resources := []schema.GroupVersionResource{{Group: singles, Version: "v1", Resource: "volumesnapshotcontents"}}
	for _, version := range cluster.GroupSnapshotVersions() {
		resources = append(resources, schema.GroupVersionResource{Group: groups, Version: version, Resource: "volumegroupsnapshotcontents"})
	}
	for _, resource := range resources {
		content, err := f.Dynamic.Resource(resource).Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			continue
		}
		if err != nil {
			return nil, err
		}
		return &Doubt{
			Risk:    "The backend may hold the snapshot of content " + name + ", and Outrigger would no longer look for it.",
			objects: f.Dynamic.Resource(resource), name: name, value: string(content.GetUID()), open: doubtOfContent,
		}, checkContent(content)
	}
	return nil, nil
}

// doubtOfContent returns its UID while it is marked, and has no handle.
func doubtOfContent(content *unstructured.Unstructured) []string {
	single, _, _ := unstructured.NestedString(content.Object, "status", "snapshotHandle")
	group, _, _ := unstructured.NestedString(content.Object, "status", "volumeGroupSnapshotHandle")
	isMarked := content.GetLabels()[wellknown.LabelInDoubt] != "" ||
		hasAnnotation(content, wellknown.AnnSnapshotBeingCreated, wellknown.AnnGroupBeingCreated)
	if !isMarked || single+group != "" {
		return nil
	}
	return []string{string(content.GetUID())}
}

func checkContent(content *unstructured.Unstructured) error {
	switch {
	case len(doubtOfContent(content)) == 0:
		return fmt.Errorf("the snapshot of content %s is not being looked for; kubectl describe says what it waits for", content.GetName())
	case !hasAnnotation(content, wellknown.AnnSnapshotBeingDeleted, wellknown.AnnGroupBeingDeleted):
		return fmt.Errorf("the snapshot of content %s is still wanted; delete its VolumeSnapshot or VolumeGroupSnapshot first", content.GetName())
	default:
		return nil
	}
}

func hasAnnotation(object *unstructured.Unstructured, keys ...string) bool {
	return slices.ContainsFunc(keys, func(key string) bool { return object.GetAnnotations()[key] != "" })
}

// Ask writes the annotation, and drops from it what has ended. It fails with a Conflict if the object changes meanwhile.
func (d *Doubt) Ask(ctx context.Context) error {
	object, err := d.objects.Get(ctx, d.name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	asked := append(strings.Split(object.GetAnnotations()[wellknown.AnnDismiss], ","), d.value)
	values := slices.DeleteFunc(d.open(object), func(value string) bool { return !slices.Contains(asked, value) })
	patch, err := json.Marshal(metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{
		ResourceVersion: object.GetResourceVersion(), Annotations: map[string]string{wellknown.AnnDismiss: strings.Join(values, ",")},
	}})
	if err != nil {
		return err
	}
	_, err = d.objects.Patch(ctx, d.name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// IsOver reports whether the sidecar has ended the doubt.
func (d *Doubt) IsOver(ctx context.Context) (bool, error) {
	object, err := d.objects.Get(ctx, d.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return err == nil && !slices.Contains(d.open(object), d.value), err
}
