package snapshot

import (
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is all that is particular to groups.

func groupNames() *names {
	return &names{
		kind: "VolumeGroupSnapshot", word: "volumegroupsnapshot", isGroup: true,
		reasonPrefix: "Group", finalizer: wellknown.FinalizerGroupContent,
		beingCreated: wellknown.AnnGroupBeingCreated, beingDeleted: wellknown.AnnGroupBeingDeleted,
		secretName: wellknown.AnnGroupSecretName, secretNamespace: wellknown.AnnGroupSecretNamespace,
		createSecret: "group-snapshotter", lookupSecret: "group-snapshotter-get",
	}
}

func newGroups(of scope, naming naming) *kind {
	k := &kind{names: groupNames(), naming: naming, queue: "csi-snapshotter-groupsnapshotcontent", canLookUp: true}
	k.backend = func(d driver.Client) backend { return groupBackend{d} }
	for _, version := range cluster.GroupSnapshotVersions() {
		k.stores = append(k.stores, newStore(of, k.names, groupv1.GroupName+"/"+version, readGroup, groupStatusOf))
	}
	return k
}

func readGroup(obj *groupv1.VolumeGroupSnapshotContent) (*content, string) {
	spec, status := obj.Spec, ptr.Deref(obj.Status, groupv1.VolumeGroupSnapshotContentStatus{})
	c := &content{
		ObjectMeta: obj.ObjectMeta,
		snapshot:   spec.VolumeGroupSnapshotRef,
		class:      ptr.Deref(spec.VolumeGroupSnapshotClassName, ""),
		deletes:    spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete,
		volumes:    slices.Clone(spec.Source.VolumeHandles),
		failure:    failureOf(status.Error),
		stored: snapshot{
			handle: ptr.Deref(status.VolumeGroupSnapshotHandle, ""), ready: ptr.Deref(status.ReadyToUse, false),
			created: ptr.Deref(status.CreationTime, metav1.Time{}).Time,
		},
	}
	for _, info := range status.VolumeSnapshotInfoList {
		c.stored.members = append(c.stored.members, snapshot{
			handle: info.SnapshotHandle, volume: info.VolumeHandle, ready: ptr.Deref(info.ReadyToUse, false),
			created: timeOf(info.CreationTime), size: ptr.Deref(info.RestoreSize, 0),
		})
	}
	if given := spec.Source.GroupSnapshotHandles; given != nil {
		c.given.handle = given.VolumeGroupSnapshotHandle
		for _, handle := range given.VolumeSnapshotHandles {
			c.given.members = append(c.given.members, snapshot{handle: handle})
		}
	}
	return c, spec.Driver
}

// groupStatus is part of a merge patch: a nil field is removed. The handle cannot be changed, and the members are never removed.
type groupStatus struct {
	Handle  *string                      `json:"volumeGroupSnapshotHandle"`
	Ready   *bool                        `json:"readyToUse"`
	Created *metav1.Time                 `json:"creationTime"`
	Error   *statusError                 `json:"error"`
	Members []groupv1.VolumeSnapshotInfo `json:"volumeSnapshotInfoList,omitempty"`
}

func groupStatusOf(c *content, s snapshot, failure *statusError) groupStatus {
	status := groupStatus{Handle: unlessZero(s.handle), Ready: &s.ready, Created: unlessZero(metav1.NewTime(s.created)), Error: failure}
	// snapshot-controller makes an object of each entry, and a pre-provisioned group has its own.
	if !c.isDynamic() {
		return status
	}
	for _, member := range s.members {
		status.Members = append(status.Members, groupv1.VolumeSnapshotInfo{
			VolumeHandle: member.volume, SnapshotHandle: member.handle,
			ReadyToUse: &member.ready, CreationTime: nanosecondsOf(member.created), RestoreSize: unlessZero(member.size),
		})
	}
	return status
}

type groupBackend struct{ driver driver.Client }

func (b groupBackend) Ready() error { return b.driver.Ready() }

func groupOf(group *csi.VolumeGroupSnapshot) snapshot {
	s := snapshot{handle: group.GetGroupSnapshotId(), ready: group.GetReadyToUse(), created: timeOfReply(group.GetCreationTime())}
	for _, member := range group.GetSnapshots() {
		s.members = append(s.members, snapshotOf(member))
	}
	return s
}

func (b groupBackend) Create(ctx context.Context, c *content, r *request, secrets map[string]string) (snapshot, error) {
	made, err := b.driver.CreateGroupSnapshot(ctx, &csi.CreateVolumeGroupSnapshotRequest{
		Name: r.Name, SourceVolumeIds: c.volumes, Parameters: r.Parameters, Secrets: secrets,
	})
	return groupOf(made), err
}

func (b groupBackend) LookUp(ctx context.Context, target snapshot, secrets map[string]string) (snapshot, error) {
	found, err := b.driver.GetGroupSnapshot(ctx, &csi.GetVolumeGroupSnapshotRequest{
		GroupSnapshotId: target.handle, SnapshotIds: target.memberHandles(), Secrets: secrets,
	})
	return groupOf(found), err
}

func (b groupBackend) Delete(ctx context.Context, target snapshot, secrets map[string]string) error {
	return b.driver.DeleteGroupSnapshot(ctx, &csi.DeleteVolumeGroupSnapshotRequest{
		GroupSnapshotId: target.handle, SnapshotIds: target.memberHandles(), Secrets: secrets,
	})
}

func (groupBackend) SnapshotsOf(context.Context, string, map[string]string) ([]string, error) {
	return nil, errors.New("CSI has no list of group snapshots")
}
