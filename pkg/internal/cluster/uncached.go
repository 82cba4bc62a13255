package cluster

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	kjson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/rest"
)

// GroupSnapshotVersions returns the versions of the API of group snapshots that Outrigger reads, the preferred one first.
// They have the same fields.
func GroupSnapshotVersions() []string { return []string{"v1", "v1beta2"} }

// Custom names a custom resource. It is read as JSON, and needs no scheme.
type Custom struct {
	// API is its group and version.
	API, Resource string
	// Namespace is empty for objects that have none, and for those of every namespace.
	Namespace string
}

func (of Custom) request(c *Cluster, verb string) *rest.Request {
	request := c.Client.CoreV1().RESTClient().Verb(verb).AbsPath("/apis", of.API)
	request.SetHeader("Accept", runtime.ContentTypeJSON).SetHeader("Content-Type", runtime.ContentTypeJSON)
	return request.NamespaceIfScoped(of.Namespace, of.Namespace != "").Resource(of.Resource)
}

// GetCustom reads an object from the API server.
func GetCustom[T any](ctx context.Context, c *Cluster, of Custom, name string) (*T, error) {
	return fetch[T](ctx, of.request(c, http.MethodGet).Name(name))
}

// PatchCustom sends a JSON merge patch, and returns the result.
func PatchCustom[T, Patch any](ctx context.Context, c *Cluster, of Custom, name string, patch Patch, subresource ...string) (*T, error) {
	body, err := kjson.Marshal(patch)
	if err != nil {
		return nil, err
	}
	request := of.request(c, http.MethodPatch).Name(name).SubResource(subresource...)
	return fetch[T](ctx, request.SetHeader("Content-Type", string(types.MergePatchType)).Body(body))
}

// EachCustom visits every object, a page at a time.
func EachCustom[T any](ctx context.Context, c *Cluster, of Custom, visit func(*T)) error {
	type list struct {
		metav1.ListMeta `json:"metadata"`
		Items           []*T `json:"items"`
	}
	for token := ""; ; {
		page, err := fetch[list](ctx, of.request(c, http.MethodGet).Param("limit", "250").Param("continue", token))
		if err != nil {
			return err
		}
		for _, item := range page.Items {
			visit(item)
		}
		token = page.Continue
		if token == "" {
			return nil
		}
	}
}

func fetch[T any](ctx context.Context, request *rest.Request) (*T, error) {
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return nil, err
	}
	body, _ := result.Raw()
	obj := new(T)
	return obj, json.Unmarshal(body, obj)
}

// The custom resources below are read on demand and never watched, so that a
// missing CRD or permission troubles only the claims that need it.

// SnapshotGroup is the API group of VolumeSnapshots.
const SnapshotGroup = "snapshot.storage.k8s.io"

func snapshotsIn(namespace string) Custom {
	return Custom{API: SnapshotGroup + "/v1", Resource: "volumesnapshots", Namespace: namespace}
}

// Snapshot is what a restore reads of a VolumeSnapshot.
type Snapshot struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Source struct {
			Content string `json:"volumeSnapshotContentName"`
		} `json:"source"`
	} `json:"spec"`
	Status struct {
		Content     string             `json:"boundVolumeSnapshotContentName"`
		ReadyToUse  bool               `json:"readyToUse"`
		RestoreSize *resource.Quantity `json:"restoreSize"`
	} `json:"status"`
	whole []byte
}

// SnapshotContent is what a restore reads of a VolumeSnapshotContent.
type SnapshotContent struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Driver           string                       `json:"driver"`
		Snapshot         corev1.ObjectReference       `json:"volumeSnapshotRef"`
		SourceVolumeMode *corev1.PersistentVolumeMode `json:"sourceVolumeMode"`
	} `json:"spec"`
	Status struct {
		Handle string `json:"snapshotHandle"`
	} `json:"status"`
}

// ReferenceGrant lets objects in other namespaces refer to some in its own.
type ReferenceGrant struct {
	Spec struct {
		From []grantParty `json:"from"`
		To   []grantParty `json:"to"`
	} `json:"spec"`
}

type grantParty struct {
	Group     string `json:"group"`
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Permits reports whether claims in a namespace may use the given object.
func (g ReferenceGrant) Permits(namespace, group, kind, name string) bool {
	return slices.Contains(g.Spec.From, grantParty{Kind: "PersistentVolumeClaim", Namespace: namespace}) &&
		(slices.Contains(g.Spec.To, grantParty{Group: group, Kind: kind}) ||
			slices.Contains(g.Spec.To, grantParty{Group: group, Kind: kind, Name: name}))
}

// Snapshot reads a VolumeSnapshot.
func (c *Cluster) Snapshot(ctx context.Context, namespace, name string) (*Snapshot, error) {
	whole, err := GetCustom[jsontext.Value](ctx, c, snapshotsIn(namespace), name)
	if err != nil {
		return nil, err
	}
	snapshot := &Snapshot{whole: *whole}
	if err := json.Unmarshal(*whole, snapshot); err != nil {
		return nil, err
	}
	return snapshot, nil
}

// SaveSnapshotFinalizers writes back the finalizers of a snapshot that Snapshot
// returned. It updates, because upstream's RBAC does not allow a patch.
func (c *Cluster) SaveSnapshotFinalizers(ctx context.Context, snapshot *Snapshot) error {
	var whole unstructured.Unstructured
	if err := whole.UnmarshalJSON(snapshot.whole); err != nil {
		return err
	}
	whole.SetFinalizers(snapshot.Finalizers)
	body, err := whole.MarshalJSON()
	if err != nil {
		return err
	}
	return snapshotsIn(snapshot.Namespace).request(c, http.MethodPut).Name(snapshot.Name).Body(body).Do(ctx).Error()
}

// SnapshotContent reads a VolumeSnapshotContent.
func (c *Cluster) SnapshotContent(ctx context.Context, name string) (*SnapshotContent, error) {
	return GetCustom[SnapshotContent](ctx, c, Custom{API: SnapshotGroup + "/v1", Resource: "volumesnapshotcontents"}, name)
}

// EachSnapshot visits every VolumeSnapshot of the cluster.
func (c *Cluster) EachSnapshot(ctx context.Context, visit func(*Snapshot)) error {
	return EachCustom(ctx, c, snapshotsIn(metav1.NamespaceAll), visit)
}

// ReferenceGrants lists the grants of a namespace.
func (c *Cluster) ReferenceGrants(ctx context.Context, namespace string) ([]ReferenceGrant, error) {
	var grants []ReferenceGrant
	of := Custom{API: "gateway.networking.k8s.io/v1beta1", Resource: "referencegrants", Namespace: namespace}
	err := EachCustom(ctx, c, of, func(grant *ReferenceGrant) { grants = append(grants, *grant) })
	return grants, err
}

// AttributesClass reads a VolumeAttributesClass from v1, or from v1beta1 on a cluster that serves only
// that. A class that does not exist is a NotFound error. A cluster that serves neither version is not.
func (c *Cluster) AttributesClass(ctx context.Context, name string) (*storagev1.VolumeAttributesClass, error) {
	class, err := c.Client.StorageV1().VolumeAttributesClasses().Get(ctx, name, metav1.GetOptions{})
	if !notServed(err, name) {
		return class, err
	}
	beta, err := c.Client.StorageV1beta1().VolumeAttributesClasses().Get(ctx, name, metav1.GetOptions{})
	if notServed(err, name) {
		return nil, noAttributesClassesError{}
	}
	if err != nil {
		return nil, err
	}
	return &storagev1.VolumeAttributesClass{ObjectMeta: beta.ObjectMeta, DriverName: beta.DriverName, Parameters: beta.Parameters}, nil
}

// notServed tells a 404 for a whole resource from one for an object, which the API server names.
func notServed(err error, name string) bool {
	var status apierrors.APIStatus
	if !apierrors.IsNotFound(err) || !errors.As(err, &status) {
		return false
	}
	details := status.Status().Details
	namesTheObject := details != nil && details.Name == name
	// For a reply that is no Status, client-go fills the details in by itself.
	return !namesTheObject || apierrors.IsUnexpectedServerError(err)
}

type noAttributesClassesError struct{}

func (noAttributesClassesError) Error() string {
	return "the API server serves volumeattributesclasses in neither storage.k8s.io/v1 nor v1beta1"
}

// Advice says what to do about it.
func (noAttributesClassesError) Advice() string {
	return "Enable that API with kube-apiserver's --runtime-config, or recreate the claim without an attributes class"
}
