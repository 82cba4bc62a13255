package snapshot

import (
	"cmp"
	"context"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/protobuf/types/known/timestamppb"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is all that is particular to single snapshots.

func singleNames() *names {
	return &names{
		kind: "VolumeSnapshot", word: "volumesnapshot", finalizer: wellknown.FinalizerSnapshotContent,
		beingCreated: wellknown.AnnSnapshotBeingCreated, beingDeleted: wellknown.AnnSnapshotBeingDeleted,
		secretName: wellknown.AnnSnapshotSecretName, secretNamespace: wellknown.AnnSnapshotSecretNamespace,
		createSecret: "snapshotter", lookupSecret: "snapshotter-list",
	}
}

func newSingles(of scope, naming naming) *kind {
	k := &kind{names: singleNames(), naming: naming, queue: "csi-snapshotter-content"}
	k.backend = func(d driver.Client) backend { return singleBackend{d} }
	k.stores = []store{newStore(of, k.names, snapshotv1.SchemeGroupVersion.String(), readSingle, singleStatusOf)}
	return k
}

func readSingle(obj *snapshotv1.VolumeSnapshotContent) (*content, string) {
	spec, status := obj.Spec, ptr.Deref(obj.Status, snapshotv1.VolumeSnapshotContentStatus{})
	c := &content{
		ObjectMeta: obj.ObjectMeta,
		snapshot:   spec.VolumeSnapshotRef,
		class:      ptr.Deref(spec.VolumeSnapshotClassName, ""),
		deletes:    spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete,
		given:      snapshot{handle: ptr.Deref(spec.Source.SnapshotHandle, "")},
		failure:    failureOf(status.Error),
		stored: snapshot{
			handle: ptr.Deref(status.SnapshotHandle, ""), ready: ptr.Deref(status.ReadyToUse, false),
			created: timeOf(status.CreationTime), size: ptr.Deref(status.RestoreSize, 0), group: ptr.Deref(status.VolumeGroupSnapshotHandle, ""),
		},
	}
	c.statusHasGroup = c.stored.group != ""
	c.stored.group = cmp.Or(c.stored.group, c.hiddenGroup())
	if spec.Source.VolumeHandle != nil {
		c.volumes = []string{*spec.Source.VolumeHandle}
	}
	return c, spec.Driver
}

func timeOf(nanoseconds *int64) time.Time {
	if nanoseconds == nil {
		return time.Time{}
	}
	return time.Unix(0, *nanoseconds)
}

// singleStatus is the whole status, as part of a merge patch: a nil field is removed.
type singleStatus struct {
	Handle  *string      `json:"snapshotHandle"`
	Ready   *bool        `json:"readyToUse"`
	Created *int64       `json:"creationTime"`
	Size    *int64       `json:"restoreSize"`
	Group   *string      `json:"volumeGroupSnapshotHandle"`
	Error   *statusError `json:"error"`
}

func singleStatusOf(c *content, s snapshot, failure *statusError) singleStatus {
	status := singleStatus{
		Handle:  unlessZero(s.handle),
		Ready:   &s.ready,
		Size:    unlessZero(s.size),
		Created: nanosecondsOf(s.created),
		Error:   failure,
	}
	if c.hiddenGroup() == "" {
		status.Group = unlessZero(s.group)
	}
	return status
}

func nanosecondsOf(t time.Time) *int64 {
	if t.IsZero() {
		return nil
	}
	return new(t.UnixNano())
}

// timeOfReply is the zero time if the driver gave none.
func timeOfReply(t *timestamppb.Timestamp) time.Time {
	if t.GetSeconds() <= 0 {
		return time.Time{}
	}
	return t.AsTime()
}

func unlessZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}

type singleBackend struct{ driver driver.Client }

func (b singleBackend) Ready() error { return b.driver.Ready() }

func snapshotOf(s *csi.Snapshot) snapshot {
	return snapshot{
		handle: s.GetSnapshotId(), ready: s.GetReadyToUse(), created: timeOfReply(s.GetCreationTime()), size: max(s.GetSizeBytes(), 0),
		group: s.GetGroupSnapshotId(), volume: s.GetSourceVolumeId(), place: topology.PlaceOfCSI(s.GetAccessibleTopology()),
	}
}

func (b singleBackend) Create(ctx context.Context, c *content, r *request, secrets map[string]string) (snapshot, error) {
	made, err := b.driver.CreateSnapshot(ctx, &csi.CreateSnapshotRequest{
		Name: r.Name, SourceVolumeId: c.volumes[0], Parameters: r.Parameters, Secrets: secrets,
	})
	return snapshotOf(made), err
}

func (b singleBackend) LookUp(ctx context.Context, target snapshot, secrets map[string]string) (snapshot, error) {
	found, err := b.driver.FindSnapshot(ctx, target.handle, secrets)
	return snapshotOf(found), err
}

func (b singleBackend) Delete(ctx context.Context, target snapshot, secrets map[string]string) error {
	return b.driver.DeleteSnapshot(ctx, target.handle, secrets)
}

func (b singleBackend) SnapshotsOf(ctx context.Context, volume string, secrets map[string]string) ([]string, error) {
	return b.driver.SnapshotsOf(ctx, volume, secrets)
}
