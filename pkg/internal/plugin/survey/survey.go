// Package survey reads from a cluster what a diagnosis needs. A kind that it may
// not read is noted as such, so that a tenant gets what answer there is.
package survey

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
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
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// maxLookUps bounds the requests for single objects in one survey.
const maxLookUps = 500

// Survey fills one ClusterState.
type Survey struct {
	client kubernetes.Interface
	// meta tells whether a Secret exists without reading its data.
	meta      metadata.Interface
	snapshots snapshotclient.SnapshotV1Interface
	// dynamic reads group snapshots, in whichever version is served.
	dynamic dynamic.Interface
	// now is the API server's time at its latest answer. A laptop's clock may be off by more than a Lease lasts.
	now   atomic.Pointer[time.Time]
	state diagnose.ClusterState
	// err is the first failure that is not a matter of permission.
	err error
}

// New prepares a survey of the cluster that a config names.
func New(config *rest.Config) (*Survey, error) {
	s := &Survey{state: diagnose.ClusterState{
		Exists: map[diagnose.Ref]bool{}, Unread: map[diagnose.Kind]string{}, GroupsInDoubt: map[string][]string{},
	}}
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return clockReader{next, &s.now} })
	var errs [4]error
	s.client, errs[0] = kubernetes.NewForConfig(config)
	s.meta, errs[1] = metadata.NewForConfig(config)
	s.snapshots, errs[2] = snapshotclient.NewForConfig(config)
	s.dynamic, errs[3] = dynamic.NewForConfig(config)
	return s, cmp.Or(errs[:]...)
}

type clockReader struct {
	next http.RoundTripper
	now  *atomic.Pointer[time.Time]
}

func (c clockReader) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := c.next.RoundTrip(req)
	if err == nil {
		if date, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
			c.now.Store(&date)
		}
	}
	return resp, err
}

func (s *Survey) note(kind diagnose.Kind, err error) {
	if apierrors.IsForbidden(err) {
		s.state.Unread[kind] = "forbidden"
	} else if err != nil && s.err == nil {
		s.err = fmt.Errorf("reading %s: %w", kind, err)
	}
}

// Lister is a typed client's List.
type Lister[L runtime.Object] = func(context.Context, metav1.ListOptions) (L, error)

// List returns the items of every page of a list.
func List[T any, L runtime.Object](ctx context.Context, page Lister[L], opts metav1.ListOptions) (items []T, _ error) {
	pages := pager.New(func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return page(ctx, o) })
	err := pages.EachListItem(ctx, opts, func(o runtime.Object) error {
		items = append(items, *any(o).(*T))
		return nil
	})
	return items, err
}

// Find returns nil for an object that does not exist.
func Find[T any](ctx context.Context, get func(context.Context, string, metav1.GetOptions) (*T, error), name string) (*T, error) {
	object, err := get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, cluster.IgnoreNotFound(err)
	}
	return object, nil
}

// read appends what is selected by its fields.
func read[T any, L runtime.Object](
	ctx context.Context, s *Survey, kind diagnose.Kind, into *[]T, page Lister[L], fields string,
) (served bool) {
	items, served := selected[T](ctx, s, kind, page, metav1.ListOptions{FieldSelector: fields})
	*into = append(*into, items...)
	return served
}

// selected lists a kind that the diagnosis can do without. A custom resource that is not served has no objects.
func selected[T any, L runtime.Object](
	ctx context.Context, s *Survey, kind diagnose.Kind, page Lister[L], opts metav1.ListOptions,
) (items []T, served bool) {
	if s.err != nil {
		return nil, false
	}
	items, err := List[T](ctx, page, opts)
	isCustom := slices.Contains([]diagnose.Kind{diagnose.Snapshots, diagnose.Contents, diagnose.Groups, snapshotClasses}, kind)
	if isCustom && apierrors.IsNotFound(err) {
		return nil, false
	}
	s.note(kind, err)
	return items, true
}

// readShared reads what does not depend on the object in question.
func (s *Survey) readShared(ctx context.Context) {
	storage := s.client.StorageV1()
	read(ctx, s, diagnose.Classes, &s.state.Classes, storage.StorageClasses().List, "")
	read(ctx, s, diagnose.CSIDrivers, &s.state.CSIDrivers, storage.CSIDrivers().List, "")
	read(ctx, s, diagnose.CSINodes, &s.state.CSINodes, storage.CSINodes().List, "")
	read(ctx, s, diagnose.Attachments, &s.state.Attachments, storage.VolumeAttachments().List, "")
	s.readJournals(ctx)
	s.readAudits(ctx)
	s.readLeases(ctx)
}

func (s *Survey) readLeases(ctx context.Context) {
	elections := metav1.ListOptions{
		FieldSelector: "metadata.namespace!=" + corev1.NamespaceNodeLease, LabelSelector: "!" + wellknown.LabelJournal,
	}
	s.state.Leases, _ = selected[coordinationv1.Lease](ctx, s, diagnose.Leases, s.client.CoordinationV1().Leases("").List, elections)
	// Leases age fastest, so the time is theirs, however long the rest takes.
	s.state.Now = ptr.Deref(s.now.Load(), time.Now())
}

func get[T any](ctx context.Context, into *[]T, one func(context.Context, string, metav1.GetOptions) (*T, error), name string) error {
	object, err := one(ctx, name, metav1.GetOptions{})
	if err == nil {
		*into = append(*into, *object)
	}
	return err
}

// fetch reads one object into the state. That it does not exist is no error.
func (s *Survey) fetch(ctx context.Context, ref diagnose.Ref) (err error) {
	core := s.client.CoreV1()
	switch {
	case len(rest.IsValidPathSegmentName(ref.Name))+len(rest.IsValidPathSegmentName(ref.Namespace)) > 0:
		// Names come from annotations and Leases too, and nothing can have such a one.
		s.state.Exists[ref] = false
		return nil
	case ref.Kind == diagnose.Pods:
		err = get(ctx, &s.state.Pods, core.Pods(ref.Namespace).Get, ref.Name)
	case ref.Kind == diagnose.Claims:
		err = get(ctx, &s.state.Claims, core.PersistentVolumeClaims(ref.Namespace).Get, ref.Name)
	case ref.Kind == diagnose.Volumes:
		err = get(ctx, &s.state.Volumes, core.PersistentVolumes().Get, ref.Name)
	case ref.Kind == diagnose.Snapshots:
		err = get(ctx, &s.state.Snapshots, s.snapshots.VolumeSnapshots(ref.Namespace).Get, ref.Name)
	case ref.Kind == diagnose.StatefulSets, ref.Kind == diagnose.Deployments:
		err = s.fetchWorkload(ctx, ref)
	case ref.Kind == diagnose.Nodes:
		err = get(ctx, &s.state.Nodes, core.Nodes().Get, ref.Name)
	default:
		_, err = s.meta.Resource(corev1.SchemeGroupVersion.WithResource(string(ref.Kind))).
			Namespace(ref.Namespace).
			Get(ctx, ref.Name, metav1.GetOptions{})
	}
	if err == nil || apierrors.IsNotFound(err) {
		s.state.Exists[ref] = err == nil
		return nil
	}
	return err
}

// fetchWanted fetches what a diagnosis asks for, until it asks for nothing more.
func (s *Survey) fetchWanted(ctx context.Context, wants func() []diagnose.Ref) {
	for refs := wants(); len(refs) > 0 && s.err == nil; refs = wants() {
		for _, ref := range refs {
			if len(s.state.Exists) >= maxLookUps {
				s.state.Unread[ref.Kind] = fmt.Sprintf("only the first %d were looked up", maxLookUps)
			} else if s.err == nil && s.state.Unread[ref.Kind] == "" {
				s.note(ref.Kind, s.fetch(ctx, ref))
			}
		}
	}
}

// readAroundSnapshots reads the contents, and the events of both.
func (s *Survey) readAroundSnapshots(ctx context.Context, namespace string) {
	read(ctx, s, diagnose.Contents, &s.state.Contents, s.snapshots.VolumeSnapshotContents().List, "")
	events := s.client.CoreV1().Events
	read(ctx, s, diagnose.Events, &s.state.Events, events(namespace).List, "involvedObject.kind=VolumeSnapshot")
	if len(s.state.Contents) > 0 {
		read(ctx, s, diagnose.Events, &s.state.Events, events(metav1.NamespaceDefault).List, "involvedObject.kind=VolumeSnapshotContent")
	}
}

// readSnapshots is for a status. Of the groups it reads only those that are in doubt.
func (s *Survey) readSnapshots(ctx context.Context, namespace string) {
	if served := read(ctx, s, diagnose.Snapshots, &s.state.Snapshots, s.snapshots.VolumeSnapshots(namespace).List, ""); !served {
		return
	}
	s.readAroundSnapshots(ctx, namespace)
	inDoubt := metav1.ListOptions{LabelSelector: wellknown.LabelInDoubt}
	for _, version := range cluster.GroupSnapshotVersions() {
		resource := schema.GroupVersionResource{Group: groupv1.GroupName, Version: version, Resource: string(diagnose.Groups)}
		groups, served := selected[unstructured.Unstructured](ctx, s, diagnose.Groups, s.dynamic.Resource(resource).List, inDoubt)
		for _, group := range groups {
			driver, _, _ := unstructured.NestedString(group.Object, "spec", "driver")
			s.state.GroupsInDoubt[driver] = append(s.state.GroupsInDoubt[driver], group.GetName())
		}
		if served {
			return
		}
	}
}

func (s *Survey) readJournals(ctx context.Context) {
	labelled := metav1.ListOptions{LabelSelector: wellknown.LabelJournal}
	maps, _ := selected[corev1.ConfigMap](ctx, s, diagnose.Journals, s.client.CoreV1().ConfigMaps("").List, labelled)
	for _, cm := range maps {
		records, damage := journal.Read(&cm)
		s.addJournal("ConfigMap", cm.ObjectMeta, records, damage)
	}
	leases, _ := selected[coordinationv1.Lease](ctx, s, diagnose.Leases, s.client.CoordinationV1().Leases("").List, labelled)
	for _, lease := range leases {
		records, damage := journal.ReadLease(&lease)
		s.addJournal("Lease", lease.ObjectMeta, records, damage)
	}
}

func (s *Survey) addJournal(kind string, meta metav1.ObjectMeta, records []journal.Record, damage error) {
	j := diagnose.Journal{Kind: kind, Namespace: meta.Namespace, Name: meta.Name, Driver: meta.Annotations[wellknown.AnnDriver]}
	if damage != nil {
		j.Damage = damage.Error()
	}
	switch roleOfJournal(kind, meta) {
	case "":
		// A backup copy keeps the label, but no sidecar uses it.
	case wellknown.RoleAttacher:
		// Its records matter only once their attachments are gone. Any other role's stand in the way of a rollback.
		for _, r := range records {
			j.AttacherRecords = append(j.AttacherRecords, attacherRecord(r))
		}
		s.state.AttacherJournals = append(s.state.AttacherJournals, j)
	default:
		for _, r := range records {
			j.Records = append(j.Records, diagnose.Record{
				Volume: r.Name, Claim: r.Claim.Namespace + "/" + r.Claim.Name, ClaimUID: r.Claim.UID, Class: r.Class, Opened: r.Opened,
			})
		}
		s.state.Journals = append(s.state.Journals, j)
	}
}

// roleOfJournal returns the role whose journal has an object's name, or "".
func roleOfJournal(kind string, meta metav1.ObjectMeta) string {
	driver, node := meta.Annotations[wellknown.AnnDriver], meta.Annotations[wellknown.AnnNode]
	for _, spec := range roles.All() {
		if spec.Journal == nil {
			continue
		}
		name := spec.Journal.ConfigMap(driver, node)
		if kind == "Lease" {
			name = wellknown.JournalLeaseName(name, driver, node)
		}
		if meta.Name == name {
			return spec.Name
		}
	}
	return ""
}

func attacherRecord(r journal.Record) diagnose.AttacherRecord {
	var payload struct {
		Handle, Node string
		Detached     bool
	}
	// The payload only words the message: a record counts without it.
	_ = json.Unmarshal(r.Payload, &payload)
	return diagnose.AttacherRecord{
		AttachmentUID: types.UID(r.Name), Handle: cmp.Or(payload.Handle, "a volume"), Node: cmp.Or(payload.Node, "a node"),
		Detached: payload.Detached,
	}
}
