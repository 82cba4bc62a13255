package snapshot

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"path"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// store is the contents of one kind in one API version. A content that is gone is nil.
type store interface {
	role.CatchUpper
	cache.Runner
	IsServed() bool
	WaitCurrent(ctx context.Context, since time.Time) error
	Get(name string) *content
	ByIndex(value string) []*content
	All() iter.Seq[*content]
	OnChange(handle func(old, now *content)) (cancel func())

	// These ask the API server. A patch makes c its result. It fails with a Conflict if the content has
	// changed since it was read, and with errGone if it no longer exists.
	Live(ctx context.Context, name string) (*content, error)
	PatchMetadata(ctx context.Context, c *content, patch metadataPatch) error
	// PatchStatus replaces the status. Without a snapshot it says that there is none any more.
	PatchStatus(ctx context.Context, c *content, known *snapshot, failure *statusError) error
	// PatchToDelete also gives it the policy Delete.
	PatchToDelete(ctx context.Context, c *content, patch metadataPatch) error
	LiveClass(ctx context.Context, name string) (*class, error)
}

// errGone ends the work on a content that no longer exists.
var errGone = errors.New("the content is gone")

func ofVolume(handle string) string   { return "v" + handle }
func ofSnapshot(handle string) string { return "s" + handle }
func ofMember(handle string) string   { return "m" + handle }

// ofBareName finds the handles that are a path to that name.
func ofBareName(name string) string { return "n" + name }

// metadataPatch is part of a JSON merge patch. A nil value removes its key.
type metadataPatch struct {
	ResourceVersion string             `json:"resourceVersion"`
	Finalizers      *[]string          `json:"finalizers,omitempty"`
	Annotations     map[string]*string `json:"annotations,omitempty"`
	Labels          map[string]*string `json:"labels,omitempty"`
}

type statusError = snapshotv1.VolumeSnapshotError

// typedStore implements store for the API type T, whose status is patched with a Status.
type typedStore[T any, P cache.Object[T], Status any] struct {
	*cache.Cache[T, P]
	cluster  *cluster.Cluster
	names    *names
	contents cluster.Custom
	read     func(*T) (c *content, driver string)
	status   func(c *content, known snapshot, failure *statusError) Status
}

// scope says which contents a store holds.
type scope struct {
	cluster *cluster.Cluster
	// onlyInDoubt also leaves it to the caller to run the store.
	onlyInDoubt bool
}

func newStore[T any, P cache.Object[T], Status any](
	of scope, n *names, api string, read func(*T) (*content, string), status func(*content, snapshot, *statusError) Status,
) store {
	s := &typedStore[T, P, Status]{
		cluster: of.cluster, names: n, read: read, status: status,
		contents: cluster.Custom{API: api, Resource: n.word + "contents"},
	}
	// Under --node-deployment the other nodes' contents are kept too: they can share a handle.
	source := cache.Source[T]{
		Client: of.cluster.Client.CoreV1().RESTClient(), CustomAPI: api, Resource: s.contents.Resource,
		Transform: func(obj *T) bool { return s.view(obj) != nil },
		Index:     func(obj *T) []string { return indexValues(s.view(obj)) },
	}
	if of.onlyInDoubt {
		source.Labels = wellknown.LabelInDoubt
		s.Cache = cache.New[T, P](source)
	} else {
		s.Cache = cluster.AddCache[T, P](of.cluster, source)
	}
	return s
}

func indexValues(c *content) (values []string) {
	for _, volume := range c.volumes {
		values = append(values, ofVolume(volume))
	}
	if source := c.Annotations[wellknown.AnnVolumeHandle]; source != "" && !c.isDynamic() {
		values = append(values, ofVolume(source))
	}
	if handle := c.target().handle; handle != "" {
		values = append(values, ofSnapshot(handle))
		if name := path.Base(handle); name != handle {
			values = append(values, ofBareName(name))
		}
	}
	for _, handle := range c.target().memberHandles() {
		values = append(values, ofMember(handle))
	}
	return values
}

// view returns nil for another driver's content.
func (s *typedStore[T, P, Status]) view(obj *T) *content {
	if obj == nil {
		return nil
	}
	c, driver := s.read(obj)
	if driver != s.cluster.Scope.Driver {
		return nil
	}
	c.names = s.names
	c.snapshot.APIVersion, c.snapshot.Kind = s.contents.API, s.names.kind
	return c
}

func (s *typedStore[T, P, Status]) Get(name string) *content { return s.view(s.Cache.Get(name)) }

func (s *typedStore[T, P, Status]) ByIndex(value string) (found []*content) {
	for _, obj := range s.Cache.ByIndex(value) {
		found = append(found, s.view(obj))
	}
	return found
}

func (s *typedStore[T, P, Status]) All() iter.Seq[*content] {
	return func(yield func(*content) bool) {
		for obj := range s.Cache.All() {
			if !yield(s.view(obj)) {
				return
			}
		}
	}
}

func (s *typedStore[T, P, Status]) OnChange(handle func(old, now *content)) (cancel func()) {
	return s.Cache.OnChange(func(old, now *T) { handle(s.view(old), s.view(now)) })
}

func (s *typedStore[T, P, Status]) Live(ctx context.Context, name string) (*content, error) {
	obj, err := cluster.GetCustom[T](ctx, s.cluster, s.contents, name)
	if err != nil {
		return nil, cluster.IgnoreNotFound(err)
	}
	return s.view(obj), nil
}

type patchBody[Status any] struct {
	Metadata metadataPatch `json:"metadata"`
	Status   *Status       `json:"status,omitempty"`
	Spec     *specPatch    `json:"spec,omitempty"`
}

type specPatch struct {
	Policy snapshotv1.DeletionPolicy `json:"deletionPolicy"`
}

func (s *typedStore[T, P, Status]) PatchToDelete(ctx context.Context, c *content, patch metadataPatch) error {
	return s.patch(ctx, c, patchBody[Status]{Metadata: patch, Spec: &specPatch{Policy: snapshotv1.VolumeSnapshotContentDelete}})
}

func (s *typedStore[T, P, Status]) PatchMetadata(ctx context.Context, c *content, patch metadataPatch) error {
	return s.patch(ctx, c, patchBody[Status]{Metadata: patch})
}

func (s *typedStore[T, P, Status]) PatchStatus(ctx context.Context, c *content, known *snapshot, failure *statusError) error {
	var status Status
	if known != nil {
		status = s.status(c, *known, failure)
	}
	return s.patch(ctx, c, patchBody[Status]{Status: &status}, "status")
}

func (s *typedStore[T, P, Status]) patch(ctx context.Context, c *content, body patchBody[Status], subresource ...string) error {
	body.Metadata.ResourceVersion = c.ResourceVersion
	obj, err := cluster.PatchCustom[T](ctx, s.cluster, s.contents, c.Name, body, subresource...)
	if apierrors.IsNotFound(err) {
		return errGone
	}
	if err != nil {
		return fmt.Errorf("cannot write the %sContent: %w", s.names.kind, err)
	}
	s.ApplyWrite(obj)
	*c = *s.view(obj)
	return nil
}

func (s *typedStore[T, P, Status]) LiveClass(ctx context.Context, name string) (*class, error) {
	classes := cluster.Custom{API: s.contents.API, Resource: s.names.word + "classes"}
	return cluster.GetCustom[class](ctx, s.cluster, classes, name)
}
