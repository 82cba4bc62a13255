package testdriver

import (
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// CopyOnlyInPlace makes the driver refuse each [Driver.IsDistantCopy] with a code, as one with node-local storage does.
func (d *Driver) CopyOnlyInPlace(code codes.Code) *Injected {
	return d.Inject(Fault{Method: Create, Match: d.IsDistantCopy, Err: status.Error(code, "the source is not in the requested topology")})
}

// IsDistantCopy reports whether a call is for a clone or a restore that the driver would make in another place than its source's.
func (d *Driver) IsDistantCopy(c Call) bool {
	request, _ := c.Request.(*csi.CreateVolumeRequest)
	source, where := request.GetVolumeContentSource(), request.GetAccessibilityRequirements()
	choices := slices.Concat(where.GetPreferred(), where.GetRequisite())
	if source == nil || len(choices) == 0 {
		return false
	}
	home := d.PlaceOf(source.GetVolume().GetVolumeId() + source.GetSnapshot().GetSnapshotId())
	return home != nil && !maps.Equal(home, choices[0].Segments)
}

// PlaceOf returns the topology of a volume, or of a snapshot's volume, or nil. It also knows those that were deleted.
func (d *Driver) PlaceOf(id string) map[string]string {
	if volume, exists := d.Volume(id); exists {
		return volume.Topology
	}
	for _, c := range d.Calls(Create, CreateSnapshot) {
		switch reply := c.Response.(type) {
		case *csi.CreateVolumeResponse:
			if places := reply.GetVolume().GetAccessibleTopology(); reply.GetVolume().GetVolumeId() == id && len(places) > 0 {
				return places[0].Segments
			}
		case *csi.CreateSnapshotResponse:
			if reply.GetSnapshot().GetSnapshotId() == id {
				return d.PlaceOf(reply.Snapshot.SourceVolumeId)
			}
		}
	}
	for _, snapshot := range d.Snapshots() {
		if snapshot.ID == id {
			return d.PlaceOf(snapshot.SourceVolume)
		}
	}
	return nil
}
