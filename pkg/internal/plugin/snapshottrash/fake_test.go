package snapshottrash

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// server is an API server with versions and finalizers. It binds each new VolumeSnapshot, and calls
// it ready as a driver without ListSnapshots would.
type server struct {
	snapshotclient.SnapshotV1Interface
	t         *testing.T
	contents  map[string]*Content
	snapshots map[string]*snapshotv1.VolumeSnapshot
	version   int
	// afterCreate runs when a content has been made. An error is the answer that the client gets.
	afterCreate func(*Content) error
	// snapshotErr, if set, is the answer to the creation of a VolumeSnapshot.
	snapshotErr error
}

func (s *server) store(c *Content) *Content {
	s.version++
	c.ResourceVersion = fmt.Sprint(s.version)
	s.contents[c.Name] = c
	if c.DeletionTimestamp != nil && len(c.Finalizers) == 0 {
		delete(s.contents, c.Name)
	}
	return c.DeepCopy()
}

func (s *server) VolumeSnapshotContents() snapshotclient.VolumeSnapshotContentInterface {
	return contents{server: s}
}

func (s *server) VolumeSnapshots(namespace string) snapshotclient.VolumeSnapshotInterface {
	return snapshots{server: s, namespace: namespace}
}

func notFound(name string) error { return apierrors.NewNotFound(snapshotv1.Resource("any"), name) }
func exists(name string) error   { return apierrors.NewAlreadyExists(snapshotv1.Resource("any"), name) }

type contents struct {
	snapshotclient.VolumeSnapshotContentInterface
	*server
}

func (s contents) List(context.Context, metav1.ListOptions) (*snapshotv1.VolumeSnapshotContentList, error) {
	list := &snapshotv1.VolumeSnapshotContentList{}
	for _, name := range slices.Sorted(maps.Keys(s.contents)) {
		list.Items = append(list.Items, *s.contents[name].DeepCopy())
	}
	return list, nil
}

func (s contents) Get(_ context.Context, name string, _ metav1.GetOptions) (*Content, error) {
	if s.contents[name] == nil {
		return nil, notFound(name)
	}
	return s.contents[name].DeepCopy(), nil
}

func (s contents) Create(_ context.Context, c *Content, opts metav1.CreateOptions) (*Content, error) {
	if s.contents[c.Name] != nil {
		return nil, exists(c.Name)
	}
	if len(opts.DryRun) > 0 {
		return c, nil
	}
	c = c.DeepCopy()
	c.UID = types.UID(fmt.Sprint("uid-", s.version))
	made := s.store(c)
	if s.afterCreate != nil {
		return made, s.afterCreate(c)
	}
	return made, nil
}

func (s contents) Patch(
	_ context.Context, name string, _ types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string,
) (*Content, error) {
	old, now := s.contents[name], &Content{}
	if old == nil {
		return nil, notFound(name)
	}
	before, marshalErr := json.Marshal(old)
	after, mergeErr := jsonpatch.MergePatch(before, patch)
	if err := errors.Join(marshalErr, mergeErr, json.Unmarshal(after, now)); err != nil {
		return nil, err
	}
	if now.ResourceVersion != old.ResourceVersion {
		return nil, apierrors.NewConflict(snapshotv1.Resource("any"), name, errors.New("it has changed"))
	}
	return s.store(now), nil
}

func (s contents) Delete(_ context.Context, name string, _ metav1.DeleteOptions) error {
	if s.contents[name] == nil {
		return notFound(name)
	}
	s.contents[name].DeletionTimestamp = new(metav1.Now())
	s.store(s.contents[name])
	return nil
}

type snapshots struct {
	snapshotclient.VolumeSnapshotInterface
	*server
	namespace string
}

func (s snapshots) Get(_ context.Context, name string, _ metav1.GetOptions) (*snapshotv1.VolumeSnapshot, error) {
	if found := s.snapshots[s.namespace+"/"+name]; found != nil {
		return found.DeepCopy(), nil
	}
	return nil, notFound(name)
}

func (s snapshots) Create(
	_ context.Context, made *snapshotv1.VolumeSnapshot, opts metav1.CreateOptions,
) (*snapshotv1.VolumeSnapshot, error) {
	key := s.namespace + "/" + made.Name
	switch {
	case s.snapshots[key] != nil:
		return nil, exists(key)
	case len(opts.DryRun) > 0:
		return made, nil
	case s.snapshotErr != nil:
		return nil, s.snapshotErr
	}
	made.UID = types.UID(fmt.Sprint("snapshot-", s.version))
	c := s.contents[*made.Spec.Source.VolumeSnapshotContentName]
	c.Spec.VolumeSnapshotRef.UID = made.UID
	s.store(c)
	made.Status = &snapshotv1.VolumeSnapshotStatus{BoundVolumeSnapshotContentName: &c.Name, ReadyToUse: new(true)}
	s.snapshots[key] = made
	return made, nil
}
