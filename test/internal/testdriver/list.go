package testdriver

import (
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// page goes by the last ID returned, so that it stays right while entries come and go.
func (d *Driver) page(sorted []string, isListed func(id string) bool, token string, limit int) (ids []string, next string, _ error) {
	after, valid := strings.CutPrefix(token, "after:")
	if token != "" && !valid {
		return nil, "", status.Errorf(codes.Aborted, "unknown starting_token %q", token)
	}
	if limit < 0 {
		return nil, "", status.Error(codes.InvalidArgument, "max_entries is negative")
	}
	if size := d.cfg.PageSize; size > 0 && (limit == 0 || size < limit) {
		limit = size
	}
	start, _ := slices.BinarySearch(sorted, after+"\x00")
	for _, id := range sorted[start:] {
		if !isListed(id) {
			continue
		}
		if limit > 0 && len(ids) == limit {
			return ids, "after:" + ids[limit-1], nil
		}
		ids = append(ids, id)
	}
	return ids, "", nil
}

func (c controller) ListVolumes(_ context.Context, r *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	if err := c.d.admit(CapList); err != nil {
		return nil, err
	}
	reply := &csi.ListVolumesResponse{}
	return reply, c.d.transact(func(s *state) error {
		isListed := func(id string) bool { return !c.d.habitsFor(s.Volumes[id].Parameters).has(MissingFromList) }
		ids, next, err := c.d.page(s.sortedIDs(), isListed, r.StartingToken, int(r.MaxEntries))
		for _, id := range ids {
			v := s.Volumes[id]
			nodes := v.Nodes()
			if c.d.habitsFor(v.Parameters).has(ListsFirstNode) && len(nodes) > 1 {
				nodes = nodes[:1]
			}
			reply.Entries = append(reply.Entries, &csi.ListVolumesResponse_Entry{
				Volume: v.message(),
				Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: nodes},
			})
		}
		reply.NextToken = next
		return err
	})
}

func (c controller) ControllerGetVolume(_ context.Context, r *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	if err := c.d.admit(CapGetVolume, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	reply := &csi.ControllerGetVolumeResponse{}
	return reply, c.d.withVolume(r.VolumeId, func(v *Volume) error {
		reply.Volume, reply.Status = v.message(), &csi.ControllerGetVolumeResponse_VolumeStatus{PublishedNodeIds: v.Nodes()}
		return nil
	})
}

func (c controller) ListSnapshots(_ context.Context, r *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	if err := c.d.admit(CapListSnapshots); err != nil {
		return nil, err
	}
	reply := &csi.ListSnapshotsResponse{}
	return reply, c.d.transact(func(s *state) error {
		isAsked := func(id string) bool {
			hasSource := r.SourceVolumeId == "" || s.Snapshots[id].SourceVolume == r.SourceVolumeId
			// As with Azure, the last part of an ID finds it too.
			return hasSource && (r.SnapshotId == "" || id == r.SnapshotId || path.Base(id) == r.SnapshotId)
		}
		ids, next, err := c.d.page(slices.Sorted(maps.Keys(s.Snapshots)), isAsked, r.StartingToken, int(r.MaxEntries))
		for _, id := range ids {
			reply.Entries = append(reply.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: s.message(s.Snapshots[id])})
		}
		reply.NextToken = next
		return err
	})
}
