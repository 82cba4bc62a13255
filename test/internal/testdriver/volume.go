package testdriver

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// maxName is the spec's limit for a string.
const maxName = 128

// volumeFor checks a request and returns the volume that it asks for.
func (c controller) volumeFor(r *csi.CreateVolumeRequest) (*Volume, error) {
	if c.d.has(CapNoCreate) {
		return nil, status.Error(codes.Unimplemented, "the driver does not create volumes")
	}
	capabilities, err := c.d.describe(r.VolumeCapabilities...)
	if err != nil {
		return nil, err
	}
	if err := checkMutable(r.MutableParameters); err != nil {
		return nil, err
	}
	if _, err := ParseHabits(r.Parameters[ParamHabits]); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	required, limit := r.CapacityRange.GetRequiredBytes(), r.CapacityRange.GetLimitBytes()
	v := &Volume{
		Name: r.Name, Bytes: cmp.Or(required, limit, 1<<30), Capabilities: capabilities,
		Parameters: r.Parameters, MutableParameters: r.MutableParameters,
		SourceVolume:   r.VolumeContentSource.GetVolume().GetVolumeId(),
		SourceSnapshot: r.VolumeContentSource.GetSnapshot().GetSnapshotId(),
	}
	requisite, preferred := r.AccessibilityRequirements.GetRequisite(), r.AccessibilityRequirements.GetPreferred()
	for problem, found := range map[string]bool{
		"name must have 1 to 128 bytes":         r.Name == "" || len(r.Name) > maxName,
		"capacity_range is impossible":          required < 0 || limit < 0 || limit > 0 && limit < required,
		"the driver does not clone":             v.SourceVolume != "" && !c.d.has(CapClone),
		"the driver has no snapshots":           v.SourceSnapshot != "" && !c.d.has(CapSnapshot),
		"the driver has no mutable parameters":  len(r.MutableParameters) > 0 && !c.d.has(CapModify),
		"the driver has no topology":            r.AccessibilityRequirements != nil && !c.d.has(CapTopology),
		"a preferred topology is not requisite": !allowsAll(requisite, preferred),
		"a parameter is reserved for Outrigger": slices.ContainsFunc(slices.Collect(maps.Keys(r.Parameters)), reserved),
	} {
		if found {
			return nil, status.Error(codes.InvalidArgument, problem)
		}
	}
	if choices := slices.Concat(preferred, requisite); len(choices) > 0 {
		v.Topology = choices[0].Segments
	} else if c.d.has(CapTopology) {
		v.Topology = c.home
	}
	return v, nil
}

// checkMutable supports every key but those that start with "xx" in any case, as the unknown ones of Kubernetes' suites do.
func checkMutable(parameters map[string]string) error {
	for key := range parameters {
		if strings.HasPrefix(strings.ToLower(key), "xx") {
			return status.Errorf(codes.InvalidArgument, "the mutable parameter %s is not supported", key)
		}
	}
	return nil
}

func reserved(key string) bool { return strings.HasPrefix(key, "csi-outrigger.io/") }

// allowsAll is allows for a list as long as a large cluster's.
func allowsAll(requisite, preferred []*csi.Topology) bool {
	allowed := map[string]bool{}
	for _, t := range requisite {
		allowed[fmt.Sprint(t.Segments)] = true
	}
	return len(requisite) == 0 || !slices.ContainsFunc(preferred, func(t *csi.Topology) bool { return !allowed[fmt.Sprint(t.Segments)] })
}

func allows(requisite []*csi.Topology, segments map[string]string) bool {
	return len(requisite) == 0 || slices.ContainsFunc(requisite, func(t *csi.Topology) bool { return maps.Equal(t.Segments, segments) })
}

func (s *state) checkSource(v *Volume) error {
	var size int64
	if source := s.Volumes[v.SourceVolume]; source != nil {
		size = source.Bytes
	} else if snapshot, ok := s.Snapshots[v.SourceSnapshot]; ok {
		size = snapshot.Bytes
	} else if id := v.source(); id != "" {
		return status.Errorf(codes.NotFound, "source %s does not exist", id)
	}
	if size > v.Bytes {
		return status.Errorf(codes.OutOfRange, "the source has %d bytes, more than the %d requested", size, v.Bytes)
	}
	return nil
}

// conflict names what keeps an existing volume from answering a request, if anything does.
func (v *Volume) conflict(want *Volume, r *csi.CreateVolumeRequest) string {
	limit := r.CapacityRange.GetLimitBytes()
	switch {
	case v.Bytes < r.CapacityRange.GetRequiredBytes() || limit > 0 && v.Bytes > limit:
		return "capacity"
	case !maps.Equal(v.Parameters, want.Parameters) || !maps.Equal(v.MutableParameters, want.MutableParameters):
		return "parameters"
	case !slices.Equal(v.Capabilities, want.Capabilities):
		return "capabilities"
	case v.SourceVolume != want.SourceVolume || v.SourceSnapshot != want.SourceSnapshot:
		return "content"
	case !allows(r.AccessibilityRequirements.GetRequisite(), v.Topology):
		return "topology"
	}
	return ""
}

func (v Volume) message() *csi.Volume {
	m := &csi.Volume{VolumeId: v.ID, CapacityBytes: v.Bytes, VolumeContext: v.context()}
	if len(v.Topology) > 0 {
		m.AccessibleTopology = []*csi.Topology{{Segments: maps.Clone(v.Topology)}}
	}
	if v.SourceVolume != "" {
		m.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.SourceVolume},
		}}
	}
	if v.SourceSnapshot != "" {
		m.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: v.SourceSnapshot},
		}}
	}
	return m
}

func (c controller) DeleteVolume(_ context.Context, r *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if err := c.d.admit(0, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeResponse{}, c.d.transact(func(s *state) error {
		v := s.Volumes[r.VolumeId]
		if v == nil && s.Directories[r.VolumeId] == "" {
			return nil
		}
		if v != nil && len(v.Published) > 0 {
			return c.d.violation("volume %s cannot be deleted: it is published to %s", v.ID, strings.Join(v.Nodes(), ", "))
		}
		isOfIt := func(snapshot Snapshot) bool { return snapshot.SourceVolume == r.VolumeId }
		if c.d.has(CapDependentSnapshots) && len(s.snapshotsWhere(isOfIt)) > 0 {
			return status.Errorf(codes.FailedPrecondition, "volume %s is in use", r.VolumeId)
		}
		s.remove(r.VolumeId)
		if s.KeptOnDelete[r.VolumeId] {
			return nil
		}
		return c.d.erase(s, r.VolumeId)
	})
}
