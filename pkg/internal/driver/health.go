package driver

import (
	"context"
	"hash/maphash"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// CSI has two generations of volume health. Since 1.13 it has calls of its own. Before, it was a VolumeCondition in the
// replies of ListVolumes and ControllerGetVolume. The Go types have lost that, and drivers built on them still send it.
const (
	capabilityVolumeCondition csi.ControllerServiceCapability_RPC_Type = 11

	// conditionField is in both kinds of VolumeStatus. The other two are in the VolumeCondition.
	conditionField protowire.Number = 2
	abnormalField  protowire.Number = 1
	messageField   protowire.Number = 2
)

// HealthStatus is a kind of problem. The first three are spelt as in a claim's status.
type HealthStatus string

// The kinds.
const (
	Degraded     HealthStatus = "Degraded"
	Inaccessible HealthStatus = "Inaccessible"
	DataLoss     HealthStatus = "DataLoss"
	// Abnormal is a problem of no known kind: a VolumeCondition, or a status from a later CSI.
	Abnormal HealthStatus = "Abnormal"
)

// Problem is one thing that is wrong with a volume. Its texts are the driver's, of any size, without the request's secrets.
type Problem struct {
	Status          HealthStatus
	Reason, Message string
}

// Health is what a driver says of one volume.
type Health struct {
	// Known is false if the reply says nothing of the volume's health.
	Known    bool
	Problems []Problem
}

// ListsHealth reports whether EachHealth works. A driver with both generations is asked in the newer.
func (c Capabilities) ListsHealth() bool {
	return c.ListHealth || !c.GetHealth && c.VolumeCondition && c.List
}

// GetsHealth reports whether HealthOf works.
func (c Capabilities) GetsHealth() bool { return c.GetHealth || c.VolumeCondition && c.GetVolume }

// TellsHealth reports whether either does.
func (c Capabilities) TellsHealth() bool { return c.ListsHealth() || c.GetsHealth() }

// EachHealth visits the volumes that the driver lists, some perhaps twice. It may leave out healthy ones, and by accident any other.
func (c Client) EachHealth(ctx context.Context, pageSize int32, visit func(handle string, health Health)) error {
	seed, seen := maphash.MakeSeed(), map[uint64]bool{}
	note := func(handle string, health Health) (isNew bool) {
		visit(handle, health)
		key := maphash.String(seed, handle)
		isNew, seen[key] = !seen[key], true
		return isNew
	}
	if !c.Capabilities.ListHealth {
		return c.EachVolume(ctx, pageSize, func(entry *csi.ListVolumesResponse_Entry) bool {
			return note(entry.GetVolume().GetVolumeId(), conditionIn(entry.GetStatus()))
		})
	}
	const name = "ControllerListVolumeHealth"
	noteEntry := func(entry *csi.VolumeHealth) bool { return note(entry.GetVolumeId(), healthIn(entry, nil)) }
	return c.readList(name, pageSize, func(token string, pageSize int32) (string, int, error) {
		request := &csi.ControllerListVolumeHealthRequest{MaxEntries: pageSize, StartingToken: token}
		page, err := call(ctx, c, name, c.controller().ControllerListVolumeHealth, request, nil, false)
		return page.GetNextToken(), countNew(page.GetEntries(), noteEntry), err
	})
}

// HealthOf asks about one volume. In both generations, the code NotFound means that the driver has no such volume.
// Only the newer takes secrets.
func (c Client) HealthOf(ctx context.Context, handle string, secrets map[string]string) (Health, error) {
	if !c.Capabilities.GetHealth {
		request := &csi.ControllerGetVolumeRequest{VolumeId: handle}
		reply, err := call(ctx, c, "ControllerGetVolume", c.controller().ControllerGetVolume, request, nil, false)
		return conditionIn(reply.GetStatus()), err
	}
	request := &csi.ControllerGetVolumeHealthRequest{VolumeId: handle, Secrets: secrets}
	reply, err := call(ctx, c, "ControllerGetVolumeHealth", c.controller().ControllerGetVolumeHealth, request, secrets, false)
	return healthIn(reply.GetVolumeHealth(), secrets), err
}

func healthIn(entry *csi.VolumeHealth, secrets map[string]string) Health {
	health := Health{Known: entry != nil}
	for _, each := range entry.GetHealthStatuses() {
		health.Problems = append(health.Problems, Problem{
			Status: statusOf(each.GetStatus()), Reason: redact(each.GetReason(), secrets), Message: redact(each.GetMessage(), secrets),
		})
	}
	return health
}

func statusOf(kind csi.VolumeHealthErrorType) HealthStatus {
	switch kind {
	case csi.VolumeHealthErrorType_DEGRADED:
		return Degraded
	case csi.VolumeHealthErrorType_INACCESSIBLE:
		return Inaccessible
	case csi.VolumeHealthErrorType_DATA_LOSS:
		return DataLoss
	default:
		return Abnormal
	}
}

// conditionIn reads the VolumeCondition among the unknown fields of a VolumeStatus. One that is absent or broken says nothing.
func conditionIn(status proto.Message) Health {
	var condition []byte
	var isPresent, isAbnormal bool
	var message string
	isWhole := eachField(status.ProtoReflect().GetUnknown(), func(number protowire.Number, kind protowire.Type, value []byte) {
		if number == conditionField && kind == protowire.BytesType {
			// Protobuf merges the parts of a message that comes in several.
			part, _ := protowire.ConsumeBytes(value)
			condition, isPresent = append(condition, part...), true
		}
	})
	isWhole = isWhole && eachField(condition, func(number protowire.Number, kind protowire.Type, value []byte) {
		switch {
		case number == abnormalField && kind == protowire.VarintType:
			flag, _ := protowire.ConsumeVarint(value)
			isAbnormal = protowire.DecodeBool(flag)
		case number == messageField && kind == protowire.BytesType:
			message, _ = protowire.ConsumeString(value)
		}
	})
	switch {
	case !isPresent || !isWhole:
		return Health{}
	case isAbnormal:
		return Health{Known: true, Problems: []Problem{{Status: Abnormal, Message: message}}}
	default:
		return Health{Known: true}
	}
}

// eachField visits the fields of an encoded message, and reports whether all were well formed.
func eachField(encoded []byte, visit func(number protowire.Number, kind protowire.Type, value []byte)) bool {
	for len(encoded) > 0 {
		number, kind, size := protowire.ConsumeField(encoded)
		if size < 0 {
			return false
		}
		_, _, tagSize := protowire.ConsumeTag(encoded)
		visit(number, kind, encoded[tagSize:size])
		encoded = encoded[size:]
	}
	return true
}
