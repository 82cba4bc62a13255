package testdriver

import (
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const backup = "backup"

// SetUploading makes every snapshot unready for as long as it is set.
func (d *Driver) SetUploading(uploading bool) {
	d.mustTransact(func(s *state) { s.Uploading = uploading })
}

// Snapshots returns the backend's snapshots, the members of groups too, sorted by ID.
func (d *Driver) Snapshots() (snapshots []Snapshot) {
	d.mustTransact(func(s *state) { snapshots = s.snapshotsWhere(func(Snapshot) bool { return true }) })
	return snapshots
}

func (s *state) snapshotsWhere(matches func(Snapshot) bool) (found []Snapshot) {
	for _, id := range slices.Sorted(maps.Keys(s.Snapshots)) {
		if matches(s.Snapshots[id]) {
			found = append(found, s.Snapshots[id])
		}
	}
	return found
}

func (s *state) message(snapshot Snapshot) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: snapshot.ID, SourceVolumeId: snapshot.SourceVolume, SizeBytes: snapshot.Bytes, GroupSnapshotId: snapshot.Group,
		CreationTime: &timestamppb.Timestamp{Seconds: snapshot.CreatedUnix}, ReadyToUse: !s.Uploading,
	}
}

// takeSnapshots finds or makes those of one name.
func (d *Driver) takeSnapshots(s *state, prefix, name string, volumes []string, asGroup bool) ([]Snapshot, error) {
	have := s.snapshotsWhere(func(snapshot Snapshot) bool { return snapshot.Name == name })
	for _, id := range volumes {
		if s.Volumes[id] == nil && (len(have) == 0 || !d.habitsFor(nil).has(NameBeforeSource)) {
			return nil, status.Errorf(codes.NotFound, "volume %s does not exist", id)
		}
	}
	if len(have) > 0 {
		if !slices.EqualFunc(have, volumes, func(snapshot Snapshot, id string) bool { return snapshot.SourceVolume == id }) {
			return nil, status.Errorf(codes.AlreadyExists, "snapshot %s exists with another source", name)
		}
		return have, nil
	}
	group := ""
	if asGroup {
		group = s.newID("group")
	}
	for _, id := range volumes {
		made := Snapshot{
			ID:           s.newID(prefix),
			Name:         name,
			SourceVolume: id,
			Group:        group,
			Bytes:        s.Volumes[id].Bytes,
			CreatedUnix:  time.Now().Unix(),
		}
		s.Snapshots[made.ID] = made
		s.copyData(id, made.ID)
		if err := d.makeData(made.ID, s.directory(id)); err != nil {
			return nil, err
		}
		have = append(have, made)
	}
	return have, nil
}

func (d *Driver) removeSnapshot(s *state, id string) error {
	delete(s.Snapshots, id)
	delete(s.Data, id)
	return os.RemoveAll(d.path(id))
}

func (c controller) CreateSnapshot(_ context.Context, r *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if err := c.d.admit(CapSnapshot, field{"name", r.Name != ""}, field{"source_volume_id", r.SourceVolumeId != ""}); err != nil {
		return nil, err
	}
	if _, forbidden := r.Parameters[ParamForbidden]; forbidden {
		return nil, status.Errorf(codes.PermissionDenied, "the account may not use the parameter %s", ParamForbidden)
	}
	prefix := "snap"
	if r.Parameters[ParamType] == backup {
		prefix = backup
	}
	reply := &csi.CreateSnapshotResponse{}
	return reply, c.d.transact(func(s *state) error {
		made, err := c.d.takeSnapshots(s, prefix, r.Name, []string{r.SourceVolumeId}, false)
		if err == nil {
			reply.Snapshot = s.message(made[0])
		}
		return err
	})
}

func (c controller) DeleteSnapshot(_ context.Context, r *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	if err := c.d.admit(CapSnapshot, field{"snapshot_id", r.SnapshotId != ""}); err != nil {
		return nil, err
	}
	return &csi.DeleteSnapshotResponse{}, c.d.transact(func(s *state) error {
		snapshot, exists := s.Snapshots[r.SnapshotId]
		switch {
		case !exists:
			return nil
		case snapshot.Group != "":
			return c.d.violation("snapshot %s is a member of %s", snapshot.ID, snapshot.Group)
		}
		return c.d.removeSnapshot(s, snapshot.ID)
	})
}

type groupController struct {
	csi.UnimplementedGroupControllerServer
	d *Driver
}

func (s *state) groupMessage(members []Snapshot) *csi.VolumeGroupSnapshot {
	first := s.message(members[0])
	group := &csi.VolumeGroupSnapshot{GroupSnapshotId: first.GroupSnapshotId, CreationTime: first.CreationTime, ReadyToUse: first.ReadyToUse}
	for _, member := range members {
		group.Snapshots = append(group.Snapshots, s.message(member))
	}
	return group
}

// members checks that a request names exactly the group's snapshots. A group that does not exist has none.
func (s *state) members(group string, named []string) ([]Snapshot, error) {
	members := s.snapshotsWhere(func(snapshot Snapshot) bool { return snapshot.Group == group })
	isNamed := func(snapshot Snapshot, id string) bool { return snapshot.ID == id }
	if len(members) > 0 && !slices.EqualFunc(members, slices.Sorted(slices.Values(named)), isNamed) {
		return nil, status.Errorf(codes.InvalidArgument, "%q are not the snapshots of %s", named, group)
	}
	return members, nil
}

func (g groupController) GroupControllerGetCapabilities(
	context.Context, *csi.GroupControllerGetCapabilitiesRequest,
) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	rpc := &csi.GroupControllerServiceCapability_RPC{Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT}
	return &csi.GroupControllerGetCapabilitiesResponse{
		Capabilities: []*csi.GroupControllerServiceCapability{{Type: &csi.GroupControllerServiceCapability_Rpc{Rpc: rpc}}},
	}, g.d.admit(CapGroupSnapshot)
}

func (g groupController) CreateVolumeGroupSnapshot(
	_ context.Context, r *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	if err := g.d.admit(CapGroupSnapshot, field{"name", r.Name != ""}, field{"source_volume_ids", len(r.SourceVolumeIds) > 0}); err != nil {
		return nil, err
	}
	reply := &csi.CreateVolumeGroupSnapshotResponse{}
	return reply, g.d.transact(func(s *state) error {
		made, err := g.d.takeSnapshots(s, "snap", r.Name, r.SourceVolumeIds, true)
		if err == nil {
			reply.GroupSnapshot = s.groupMessage(made)
		}
		return err
	})
}

func (g groupController) GetVolumeGroupSnapshot(
	_ context.Context, r *csi.GetVolumeGroupSnapshotRequest,
) (*csi.GetVolumeGroupSnapshotResponse, error) {
	if err := g.d.admit(CapGroupSnapshot, field{"group_snapshot_id", r.GroupSnapshotId != ""}); err != nil {
		return nil, err
	}
	reply := &csi.GetVolumeGroupSnapshotResponse{}
	return reply, g.d.transact(func(s *state) error {
		members, err := s.members(r.GroupSnapshotId, r.SnapshotIds)
		if err == nil && len(members) == 0 {
			err = status.Errorf(codes.NotFound, "group %s does not exist", r.GroupSnapshotId)
		}
		if err == nil {
			reply.GroupSnapshot = s.groupMessage(members)
		}
		return err
	})
}

func (g groupController) DeleteVolumeGroupSnapshot(
	_ context.Context, r *csi.DeleteVolumeGroupSnapshotRequest,
) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	if err := g.d.admit(CapGroupSnapshot, field{"group_snapshot_id", r.GroupSnapshotId != ""}); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeGroupSnapshotResponse{}, g.d.transact(func(s *state) error {
		members, err := s.members(r.GroupSnapshotId, r.SnapshotIds)
		for _, member := range members {
			if err == nil {
				err = g.d.removeSnapshot(s, member.ID)
			}
		}
		return err
	})
}
