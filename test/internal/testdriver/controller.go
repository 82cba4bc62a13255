package testdriver

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type controller struct {
	csi.UnimplementedControllerServer
	d    *Driver
	home map[string]string
}

func (c controller) ControllerGetCapabilities(
	context.Context,
	*csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := &csi.ControllerGetCapabilitiesResponse{}
	offer := func(on bool, rpc csi.ControllerServiceCapability_RPC_Type) {
		if on {
			reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
				Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: rpc}},
			})
		}
	}
	has := c.d.has
	offer(!has(CapNoCreate), csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME)
	offer(has(CapPublish), csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
	offer(has(CapReadOnly), csi.ControllerServiceCapability_RPC_PUBLISH_READONLY)
	offer(has(CapList), csi.ControllerServiceCapability_RPC_LIST_VOLUMES)
	offer(has(CapList|CapPublish), csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES)
	offer(has(CapGetVolume), csi.ControllerServiceCapability_RPC_GET_VOLUME)
	offer(has(CapSnapshot), csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT)
	offer(has(CapListSnapshots), csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS)
	offer(has(CapExpand), csi.ControllerServiceCapability_RPC_EXPAND_VOLUME)
	offer(has(CapClone), csi.ControllerServiceCapability_RPC_CLONE_VOLUME)
	offer(has(CapModify), csi.ControllerServiceCapability_RPC_MODIFY_VOLUME)
	offer(has(CapCapacity), csi.ControllerServiceCapability_RPC_GET_CAPACITY)
	offer(has(CapSingleNodeMultiWriter), csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	return reply, nil
}

func (c controller) ControllerPublishVolume(
	_ context.Context,
	r *csi.ControllerPublishVolumeRequest,
) (*csi.ControllerPublishVolumeResponse, error) {
	if err := c.d.admit(CapPublish, field{"volume_id", r.VolumeId != ""}, field{"node_id", r.NodeId != ""}); err != nil {
		return nil, err
	}
	described, err := c.d.describe(r.VolumeCapability)
	if err != nil {
		return nil, err
	}
	if r.Readonly && !c.d.has(CapReadOnly) {
		return nil, status.Error(codes.InvalidArgument, "readonly needs PUBLISH_READONLY")
	}
	want := Publication{
		Capability: described[0],
		ReadOnly:   r.Readonly,
		MultiNode:  strings.HasPrefix(r.VolumeCapability.AccessMode.Mode.String(), "MULTI_NODE"),
	}
	if known := c.d.cfg.KnownNode; known != nil && !known(r.NodeId) {
		return nil, status.Errorf(codes.NotFound, "node %s does not exist", r.NodeId)
	}
	reply := &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{"device": "/dev/test/" + r.VolumeId}}
	return reply, c.d.withVolume(r.VolumeId, func(v *Volume) error {
		if have, ok := v.Published[r.NodeId]; ok {
			// A publication that was seeded has no capability to compare.
			if have.Capability != "" && have != want {
				return status.Errorf(codes.AlreadyExists, "volume %s is published to %s in another way", v.ID, r.NodeId)
			}
			return nil
		}
		for other, have := range v.Published {
			if !have.MultiNode || !want.MultiNode {
				return c.d.violation("single-node volume %s is already published to %s", v.ID, other)
			}
		}
		v.Published[r.NodeId] = want
		return nil
	})
}

func (c controller) ControllerUnpublishVolume(
	_ context.Context,
	r *csi.ControllerUnpublishVolumeRequest,
) (*csi.ControllerUnpublishVolumeResponse, error) {
	if err := c.d.admit(CapPublish, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	return &csi.ControllerUnpublishVolumeResponse{}, c.d.transact(func(s *state) error {
		if v := s.Volumes[r.VolumeId]; v != nil {
			// The spec: no node means every node.
			maps.DeleteFunc(v.Published, func(id string, _ Publication) bool { return r.NodeId == "" || id == r.NodeId })
		}
		return nil
	})
}

func (c controller) ValidateVolumeCapabilities(
	_ context.Context,
	r *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if err := c.d.admit(0, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	if _, err := c.d.describe(r.VolumeCapabilities...); err != nil {
		return nil, err
	}
	reply := &csi.ValidateVolumeCapabilitiesResponse{
		Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: r.VolumeCapabilities},
	}
	return reply, c.d.withVolume(r.VolumeId, func(*Volume) error { return nil })
}

func (c controller) GetCapacity(_ context.Context, r *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	if err := c.d.admit(CapCapacity); err != nil {
		return nil, err
	}
	c.d.mu.Lock()
	answer := c.d.capacity
	c.d.mu.Unlock()
	if answer != nil {
		return answer(r), nil
	}
	return &csi.GetCapacityResponse{AvailableCapacity: 1 << 40}, nil
}

func (c controller) ControllerModifyVolume(
	_ context.Context,
	r *csi.ControllerModifyVolumeRequest,
) (*csi.ControllerModifyVolumeResponse, error) {
	if err := c.d.admit(CapModify, field{"volume_id", r.VolumeId != ""}); err != nil {
		return nil, err
	}
	return &csi.ControllerModifyVolumeResponse{}, c.d.withVolume(r.VolumeId, func(v *Volume) error {
		if err := checkMutable(r.MutableParameters); err != nil {
			return err
		}
		// A key that is left out stays as it is.
		merged := map[string]string{}
		maps.Copy(merged, v.MutableParameters)
		maps.Copy(merged, r.MutableParameters)
		v.MutableParameters = merged
		return nil
	})
}

// field is a required field of a request.
type field struct {
	name string
	set  bool
}

// admit refuses a call that the driver does not offer or that lacks a required field.
func (d *Driver) admit(needs Capability, required ...field) error {
	if !d.has(needs) {
		return status.Error(codes.Unimplemented, "the driver does not offer this call")
	}
	for _, f := range required {
		if !f.set {
			return status.Errorf(codes.InvalidArgument, "%s is required", f.name)
		}
	}
	return nil
}

func (d *Driver) withVolume(id string, change func(*Volume) error) error {
	return d.transact(func(s *state) error {
		v := s.Volumes[id]
		if v == nil {
			return status.Errorf(codes.NotFound, "volume %s does not exist", id)
		}
		return change(v)
	})
}

// describe checks volume capabilities and returns them as sorted, comparable text.
func (d *Driver) describe(capabilities ...*csi.VolumeCapability) ([]string, error) {
	var described []string
	for _, c := range capabilities {
		mode := c.GetAccessMode().GetMode()
		if c.GetAccessType() == nil || mode == csi.VolumeCapability_AccessMode_UNKNOWN {
			return nil, status.Error(codes.InvalidArgument, "a volume capability needs an access type and an access mode")
		}
		newer := mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER ||
			mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
		if newer && !d.has(CapSingleNodeMultiWriter) {
			return nil, status.Errorf(codes.InvalidArgument, "%s needs the capability SINGLE_NODE_MULTI_WRITER", mode)
		}
		access := "block"
		if mount := c.GetMount(); mount != nil {
			access = fmt.Sprintf("mount %q %q", mount.FsType, mount.MountFlags)
		}
		described = append(described, mode.String()+" "+access)
	}
	slices.Sort(described)
	return described, d.admit(0, field{"a volume capability", len(described) > 0})
}
