package testdriver

import (
	"context"
	"fmt"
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
	givesToken := d.habitsFor(nil).has(AlwaysGivesToken)
	if givesToken && token != "" && (len(sorted) == 0 || after >= sorted[len(sorted)-1]) {
		return nil, "", status.Errorf(codes.Aborted, "starting_token %q is past the end", token)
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
	if givesToken {
		return ids, "after:" + slices.Max(append([]string{""}, sorted...)), nil
	}
	return ids, "", nil
}

// spell returns the ID of a volume or a snapshot as a list has it.
func (h Habit) spell(id string) string {
	switch number, _, hasLabel := strings.Cut(id, "-"); {
	case h.has(ListsInUpperCase):
		return strings.ToUpper(id)
	case h.has(ListsWithPool):
		return "pool/" + id
	case h.has(ListsWithNewLabel) && hasLabel:
		return number + "-renamed"
	default:
		return id
	}
}

func (h Habit) listsVolume(v *Volume) bool {
	return !h.has(MissingFromList) && (len(v.Published) > 0 || !h.has(ListsOnlyAttached))
}

func (h Habit) listedNodes(v *Volume) []string {
	nodes := v.Nodes()
	if h.has(ListsFirstNode) && len(nodes) > 1 {
		nodes = nodes[:1]
	}
	if h.has(ListsInUpperCase) {
		for i := range nodes {
			nodes[i] = strings.ToUpper(nodes[i])
		}
	}
	if h.has(PadsNodeIDs) {
		nodes = append(make([]string, len(nodes)), nodes...)
	}
	return nodes
}

// listedSnapshots returns those that ListSnapshots can find.
func (h Habit) listedSnapshots(s *state) map[string]Snapshot {
	listed := maps.Clone(s.Snapshots)
	if h.has(HidesBackups) {
		maps.DeleteFunc(listed, func(id string, _ Snapshot) bool { return strings.HasPrefix(id, backup) })
	}
	if h.has(ListsPublicSnapshots) {
		for i := range PublicSnapshots {
			id := fmt.Sprint("public-", i)
			listed[id] = Snapshot{ID: id, SourceVolume: "vol-ffffffff", Bytes: 1 << 40}
		}
	}
	return listed
}

func (c controller) ListVolumes(_ context.Context, r *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	if err := c.d.admit(CapList); err != nil {
		return nil, err
	}
	reply := &csi.ListVolumesResponse{}
	return reply, c.d.transact(func(s *state) error {
		isListed := func(id string) bool { return c.d.habitsFor(s.Volumes[id].Parameters).listsVolume(s.Volumes[id]) }
		ids, next, err := c.d.page(s.sortedIDs(), isListed, r.StartingToken, int(r.MaxEntries))
		for _, id := range ids {
			v := s.Volumes[id]
			habits, volume := c.d.habitsFor(v.Parameters), v.message()
			volume.VolumeId = habits.spell(id)
			reply.Entries = append(reply.Entries, &csi.ListVolumesResponse_Entry{
				Volume: volume,
				Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: habits.listedNodes(v)},
			})
		}
		if !c.d.habitsFor(nil).has(ListsFirstPage) {
			reply.NextToken = next
		}
		return err
	})
}

func (c controller) ControllerGetVolume(_ context.Context, r *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	if err := c.d.admit(CapGetVolume, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	if _, exists := c.d.Volume(r.VolumeId); !exists && c.d.habitsFor(nil).has(GetsAnyVolume) {
		return &csi.ControllerGetVolumeResponse{Volume: &csi.Volume{VolumeId: r.VolumeId}}, nil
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
		habits := c.d.habitsFor(nil)
		listed := habits.listedSnapshots(s)
		isAsked := func(id string) bool {
			hasSource := r.SourceVolumeId == "" || listed[id].SourceVolume == r.SourceVolumeId
			// As with Azure, the last part of an ID finds it too.
			return hasSource && (r.SnapshotId == "" || id == r.SnapshotId || path.Base(id) == r.SnapshotId)
		}
		ids, next, err := c.d.page(slices.Sorted(maps.Keys(listed)), isAsked, r.StartingToken, int(r.MaxEntries))
		for _, id := range ids {
			snapshot := s.message(listed[id])
			if r.SnapshotId == "" && !habits.has(ListsWithNewLabel) {
				snapshot.SnapshotId, snapshot.SourceVolumeId = habits.spell(id), habits.spell(snapshot.SourceVolumeId)
			}
			reply.Entries = append(reply.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: snapshot})
		}
		reply.NextToken = next
		return err
	})
}
