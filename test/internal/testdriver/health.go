package testdriver

import (
	"context"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// The calls for volume health since CSI 1.13.
const (
	ListHealth Method = "ControllerListVolumeHealth"
	GetHealth  Method = "ControllerGetVolumeHealth"
)

// Problem is one thing that is wrong with a volume. Under CapVolumeCondition only its message is sent.
type Problem struct {
	Status          csi.VolumeHealthErrorType
	Reason, Message string
}

// Degraded is a problem that leaves a volume usable.
func Degraded(reason, message string) Problem {
	return Problem{Status: csi.VolumeHealthErrorType_DEGRADED, Reason: reason, Message: message}
}

// SetHealth replaces a volume's problems. With none it is healthy. It reports whether the volume exists.
func (d *Driver) SetHealth(id string, problems ...Problem) bool {
	return d.withVolume(id, func(v *Volume) error {
		v.Problems = slices.Clone(problems)
		return nil
	}) == nil
}

// withHealth adds both generations of volume health to the controller service.
type withHealth struct{ controller }

func (c withHealth) ControllerGetCapabilities(
	ctx context.Context, r *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	const volumeCondition = 11
	reply, err := c.controller.ControllerGetCapabilities(ctx, r)
	offer := func(capability Capability, rpc csi.ControllerServiceCapability_RPC_Type) {
		if err == nil && c.d.has(capability) {
			reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
				Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: rpc}},
			})
		}
	}
	offer(CapVolumeCondition, volumeCondition)
	offer(CapGetHealth, csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH)
	offer(CapListHealth, csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH)
	return reply, err
}

// ControllerListVolumeHealth leaves out healthy volumes, as the spec advises.
func (c withHealth) ControllerListVolumeHealth(
	_ context.Context, r *csi.ControllerListVolumeHealthRequest,
) (*csi.ControllerListVolumeHealthResponse, error) {
	if err := c.d.admit(CapListHealth); err != nil {
		return nil, err
	}
	reply := &csi.ControllerListVolumeHealthResponse{}
	return reply, c.d.transact(func(s *state) error {
		isListed := func(id string) bool {
			return len(s.Volumes[id].Problems) > 0 && !c.d.habitsFor(s.Volumes[id].Parameters).has(MissingFromList)
		}
		ids, next, err := c.d.page(s.sortedIDs(), isListed, r.StartingToken, int(r.MaxEntries))
		for _, id := range ids {
			reply.Entries = append(reply.Entries, s.Volumes[id].health())
		}
		reply.NextToken = next
		return err
	})
}

func (c withHealth) ControllerGetVolumeHealth(
	_ context.Context, r *csi.ControllerGetVolumeHealthRequest,
) (*csi.ControllerGetVolumeHealthResponse, error) {
	if err := c.d.admit(CapGetHealth, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	reply := &csi.ControllerGetVolumeHealthResponse{}
	return reply, c.d.withVolume(r.VolumeId, func(v *Volume) error {
		reply.VolumeHealth = v.health()
		return nil
	})
}

func (c withHealth) ListVolumes(ctx context.Context, r *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	reply, err := c.controller.ListVolumes(ctx, r)
	if err != nil || !c.d.has(CapVolumeCondition) {
		return reply, err
	}
	return reply, c.d.transact(func(s *state) error {
		for _, entry := range reply.GetEntries() {
			addCondition(entry.GetStatus(), s.Volumes[entry.GetVolume().GetVolumeId()])
		}
		return nil
	})
}

func (c withHealth) ControllerGetVolume(ctx context.Context, r *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	reply, err := c.controller.ControllerGetVolume(ctx, r)
	if err != nil || !c.d.has(CapVolumeCondition) {
		return reply, err
	}
	return reply, c.d.transact(func(s *state) error {
		addCondition(reply.GetStatus(), s.Volumes[r.VolumeId])
		return nil
	})
}

func (v *Volume) health() *csi.VolumeHealth {
	health := &csi.VolumeHealth{VolumeId: v.ID}
	for _, p := range v.Problems {
		health.HealthStatuses = append(health.HealthStatuses,
			&csi.VolumeHealth_VolumeHealthEntry{Status: p.Status, Reason: p.Reason, Message: p.Message})
	}
	return health
}

// addCondition puts a VolumeCondition into a VolumeStatus, as a driver built on CSI 1.12 encodes it. Either may be nil.
func addCondition(status proto.Message, v *Volume) {
	const conditionField, abnormalField, messageField = 2, 1, 2
	if v == nil || !status.ProtoReflect().IsValid() {
		return
	}
	var condition []byte
	message := "the volume is healthy"
	if len(v.Problems) > 0 {
		var messages []string
		for _, p := range v.Problems {
			messages = append(messages, p.Message)
		}
		message = strings.Join(messages, "; ")
		condition = protowire.AppendVarint(protowire.AppendTag(condition, abnormalField, protowire.VarintType), 1)
	}
	condition = protowire.AppendString(protowire.AppendTag(condition, messageField, protowire.BytesType), message)
	status.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, conditionField, protowire.BytesType), condition))
}
