// Package diagnose says where a volume is stuck, why, and what to do. It is
// pure: it reads a ClusterState, of a cluster that runs Outrigger or upstream's sidecars.
package diagnose

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Kind is a resource, as RBAC names it.
type Kind string

// The resources in a ClusterState.
const (
	Pods        Kind = "pods"
	Claims      Kind = "persistentvolumeclaims"
	Volumes     Kind = "persistentvolumes"
	Classes     Kind = "storageclasses"
	Attachments Kind = "volumeattachments"
	Nodes       Kind = "nodes"
	CSINodes    Kind = "csinodes"
	CSIDrivers  Kind = "csidrivers"
	Leases      Kind = "leases"
	Events      Kind = "events"
	Secrets     Kind = "secrets"
	Journals    Kind = "configmaps"
	Snapshots   Kind = "volumesnapshots"
	Contents    Kind = "volumesnapshotcontents"
	Groups      Kind = "volumegroupsnapshotcontents"

	StatefulSets Kind = "statefulsets"
	Deployments  Kind = "deployments"
)

// Ref names an object.
type Ref struct {
	Kind            Kind
	Namespace, Name string
}

// ClusterState is the part of a cluster that a diagnosis reads.
type ClusterState struct {
	Now         time.Time
	Pods        []corev1.Pod
	Claims      []corev1.PersistentVolumeClaim
	Volumes     []corev1.PersistentVolume
	Classes     []storagev1.StorageClass
	Attachments []storagev1.VolumeAttachment
	Nodes       []corev1.Node
	CSINodes    []storagev1.CSINode
	CSIDrivers  []storagev1.CSIDriver
	Leases      []coordinationv1.Lease
	Events      []corev1.Event
	Snapshots   []snapshotv1.VolumeSnapshot
	Contents    []snapshotv1.VolumeSnapshotContent
	// Workload is the one that is to be explained, if any.
	Workload *Workload
	// AllNodes has the name and labels of every node. It is nil unless they were listed.
	AllNodes []*corev1.Node
	// Audits are the audit's reports.
	Audits []findings.Report
	// GroupsInDoubt has the names of the group contents that are in doubt, by driver.
	GroupsInDoubt map[string][]string
	Journals      []Journal
	// AttacherJournals matter only to a rollback.
	AttacherJournals []Journal
	// Exists holds the answers for objects that were asked for by name.
	Exists map[Ref]bool
	// Unread says why a kind could not be read. Nothing is concluded from the absence of its objects.
	Unread map[Kind]string
}

// Journal is one form of one journal.
type Journal struct {
	Namespace, Name, Driver string
	// Kind is ConfigMap or Lease.
	Kind string
	// An attacher's journal has AttacherRecords, and any other has Records.
	Records         []Record
	AttacherRecords []AttacherRecord
	// Damage says why the records cannot be read.
	Damage string
}

// Record is an open journal record: a volume that may exist without a PV.
type Record struct {
	Volume   string    `json:"volume"`
	Claim    string    `json:"claim"`
	ClaimUID types.UID `json:"claimUID"`
	Class    string    `json:"class"`
	Opened   time.Time `json:"opened"`
}

// AttacherRecord is an open record of an attacher: a volume that may be published.
type AttacherRecord struct {
	AttachmentUID types.UID
	Handle, Node  string
	// Detached says that the volume is off the node, and that only a detach without an answer may still land.
	Detached bool
}

// view is a ClusterState with indexes.
type view struct {
	*ClusterState
	pods        map[Ref]*corev1.Pod
	claims      map[Ref]*corev1.PersistentVolumeClaim
	volumes     map[string]*corev1.PersistentVolume
	classes     map[string]*storagev1.StorageClass
	nodes       map[string]*corev1.Node
	snapshots   map[Ref]*snapshotv1.VolumeSnapshot
	contents    map[string]*snapshotv1.VolumeSnapshotContent
	registered  map[string][]string
	attachments map[string][]*storagev1.VolumeAttachment
	users       map[Ref][]*corev1.Pod
	events      map[types.UID][]*corev1.Event
	// places is built only if something asks who shares storage.
	places func() *places.Index
	// drivers are the names that something other than a class vouches for.
	drivers []string
	// wanted collects the objects that the diagnosis would ask for by name.
	wanted map[Ref]bool
}

func index[K comparable, T any](items []T, key func(*T) K) map[K]*T {
	out := make(map[K]*T, len(items))
	for i := range items {
		out[key(&items[i])] = &items[i]
	}
	return out
}

func newView(s *ClusterState) *view {
	v := &view{
		ClusterState: s,
		pods:         index(s.Pods, func(p *corev1.Pod) Ref { return Ref{Pods, p.Namespace, p.Name} }),
		claims:       index(s.Claims, claimRef),
		volumes:      index(s.Volumes, (*corev1.PersistentVolume).GetName),
		classes:      index(s.Classes, (*storagev1.StorageClass).GetName),
		nodes:        index(s.Nodes, (*corev1.Node).GetName),
		snapshots:    index(s.Snapshots, snapshotRef),
		contents:     index(s.Contents, (*snapshotv1.VolumeSnapshotContent).GetName),
		registered:   map[string][]string{},
		attachments:  map[string][]*storagev1.VolumeAttachment{},
		users:        map[Ref][]*corev1.Pod{},
		events:       map[types.UID][]*corev1.Event{},
		wanted:       map[Ref]bool{},
	}
	v.places = sync.OnceValue(func() *places.Index { return places.New(s.Volumes, s.Classes, s.Now) })
	drivers := s.NamedDrivers()
	for _, node := range s.CSINodes {
		for _, driver := range node.Spec.Drivers {
			v.registered[node.Name] = append(v.registered[node.Name], driver.Name)
			drivers.Insert(driver.Name)
		}
	}
	for i := range s.Attachments {
		if name := s.Attachments[i].Spec.Source.PersistentVolumeName; name != nil {
			v.attachments[*name] = append(v.attachments[*name], &s.Attachments[i])
		}
	}
	for i := range s.Pods {
		// A pod may have been read twice. The index holds its latest copy.
		if pod := &s.Pods[i]; v.pods[Ref{Pods, pod.Namespace, pod.Name}] == pod {
			for _, claim := range ClaimsOf(pod) {
				v.users[claim] = append(v.users[claim], pod)
			}
		}
	}
	for i := range s.Events {
		// kube-controller-manager uses the provisioner's reason for a class that was missing, which the classes tell better.
		if e := &s.Events[i]; e.Reason != wellknown.ReasonProvisioningFailed || e.Source.Component != "persistentvolume-controller" {
			v.events[e.InvolvedObject.UID] = append(v.events[e.InvolvedObject.UID], e)
		}
	}
	v.drivers = sets.List(drivers)
	return v
}

func (v *view) read(kinds ...Kind) bool {
	return !slices.ContainsFunc(kinds, func(k Kind) bool { return v.Unread[k] != "" })
}

// missing reports whether an object is known not to exist, and asks for it if that is not known yet.
func (v *view) missing(ref Ref) bool {
	exists, asked := v.Exists[ref]
	if !asked && v.read(ref.Kind) {
		v.wanted[ref] = true
	}
	return asked && !exists
}

// lookUp finds an object in an index. With no object, gone says whether that is certain.
func lookUp[K comparable, T any](v *view, in map[K]*T, key K, ref Ref) (object *T, gone bool) {
	object = in[key]
	return object, object == nil && v.missing(ref)
}

func (v *view) wants() []Ref {
	return slices.SortedFunc(maps.Keys(v.wanted), func(a, b Ref) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
}

// latest is an object's newest event with one of the reasons, or nil.
func (v *view) latest(o metav1.Object, reasons ...string) *corev1.Event {
	var newest *corev1.Event
	for _, e := range v.events[o.GetUID()] {
		if !slices.Contains(reasons, e.Reason) {
			continue
		}
		// Times are in whole seconds, and upstream announces each try just before it fails.
		if newest == nil || when(e).After(when(newest)) || when(e).Equal(when(newest)) && e.Type == corev1.EventTypeWarning {
			newest = e
		}
	}
	return newest
}

func when(e *corev1.Event) time.Time {
	if e == nil {
		return time.Time{}
	}
	if e.Series != nil {
		return e.Series.LastObservedTime.Time
	}
	return cmp.Or(e.LastTimestamp.Time, e.EventTime.Time, e.CreationTimestamp.Time)
}

func (s *ClusterState) age(t time.Time) string { return duration.HumanDuration(max(0, s.Now.Sub(t))) }

func claimRef(c *corev1.PersistentVolumeClaim) Ref { return Ref{Claims, c.Namespace, c.Name} }

// ClaimsOf returns the claims that a pod names, and those of its ephemeral volumes.
func ClaimsOf(pod *corev1.Pod) []Ref {
	var refs []Ref
	for i, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			refs = append(refs, Ref{Claims, pod.Namespace, volume.PersistentVolumeClaim.ClaimName})
		} else if volume.Ephemeral != nil {
			refs = append(refs, Ref{Claims, pod.Namespace, ephemeral.VolumeClaimName(pod, &pod.Spec.Volumes[i])})
		}
	}
	return refs
}

// activeUsers are the pods that name a claim and have not finished.
func (v *view) activeUsers(claim Ref) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(v.users[claim]), hasFinished)
}

func hasFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// volumeDriver is the CSI driver that serves a PV, or "".
func volumeDriver(pv *corev1.PersistentVolume) string {
	if pv.Spec.CSI != nil {
		return pv.Spec.CSI.Driver
	}
	return pv.Annotations[wellknown.AnnMigratedTo]
}
