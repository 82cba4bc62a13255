package driver

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Client makes one role's calls during one term. A call that was sent and failed
// returns an *Error; any other error means that nothing was sent.
type Client struct {
	*Driver
	// Timeout bounds each call.
	Timeout time.Duration
	// Fence, if set, is asked just before each call, and refuses it by returning an error.
	Fence func() error
}

type method[Request, Reply any] func(context.Context, Request, ...grpc.CallOption) (Reply, error)

func call[Request proto.Message, Reply any](
	ctx context.Context,
	c Client,
	name string,
	m method[Request, Reply],
	request Request,
	secrets map[string]string,
	migrated bool,
) (Reply, error) {
	var none Reply
	if err := c.Ready(); err != nil {
		return none, err
	}
	if err := ctx.Err(); err != nil {
		return none, err
	}
	if c.Fence != nil {
		if err := c.Fence(); err != nil {
			return none, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	began := new(time.Now())
	c.running.Set(began, true)
	defer c.running.Delete(began)
	secrets = notShownBy(request, secrets)
	var header, trailer metadata.MD
	reply, err := m(ctx, request, callInfo{migrated: migrated, secrets: secrets}, grpc.Header(&header), grpc.Trailer(&trailer))
	if err != nil {
		s := status.Convert(err)
		failure := &Error{Call: name, Code: s.Code(), Message: redact(s.Message(), secrets)}
		// gRPC reports a broken connection with codes that drivers use too, but only a reply has metadata.
		failure.Unanswered = len(header)+len(trailer) == 0 || ctx.Err() != nil
		// The driver's side of the deadline may fire a moment before ours; either way the words are gRPC's.
		if deadline, _ := ctx.Deadline(); time.Until(deadline) < c.Timeout/100 &&
			(s.Code() == codes.DeadlineExceeded || s.Code() == codes.Canceled) {
			failure.Code, failure.Message = codes.DeadlineExceeded, "no answer within "+c.Timeout.String()
			failure.Unanswered = true
		}
		return none, failure
	}
	return reply, nil
}

func (c Client) controller() csi.ControllerClient { return csi.NewControllerClient(c.conn) }

// CreateVolume returns the volume that the driver made or found. Migrated marks an in-tree volume in the metrics.
func (c Client) CreateVolume(ctx context.Context, request *csi.CreateVolumeRequest, migrated bool) (*csi.Volume, error) {
	reply, err := call(ctx, c, "CreateVolume", c.controller().CreateVolume, request, request.Secrets, migrated)
	if err == nil && reply.GetVolume().GetVolumeId() == "" {
		return nil, &Error{Call: "CreateVolume", Code: codes.Internal, Message: "the driver reported success without a volume ID"}
	}
	return reply.GetVolume(), err
}

// DeleteVolume deletes a volume.
func (c Client) DeleteVolume(ctx context.Context, handle string, secrets map[string]string, migrated bool) error {
	request := &csi.DeleteVolumeRequest{VolumeId: handle, Secrets: secrets}
	_, err := call(ctx, c, "DeleteVolume", c.controller().DeleteVolume, request, secrets, migrated)
	return err
}

// Publish attaches a volume and returns its publish context.
func (c Client) Publish(ctx context.Context, request *csi.ControllerPublishVolumeRequest, migrated bool) (map[string]string, error) {
	reply, err := call(ctx, c, "ControllerPublishVolume", c.controller().ControllerPublishVolume, request, request.Secrets, migrated)
	return reply.GetPublishContext(), err
}

// Unpublish detaches a volume from one node.
func (c Client) Unpublish(ctx context.Context, request *csi.ControllerUnpublishVolumeRequest, migrated bool) error {
	if request.NodeId == "" {
		return fmt.Errorf("refusing to unpublish %s without a node ID, which would mean every node", request.VolumeId)
	}
	_, err := call(ctx, c, "ControllerUnpublishVolume", c.controller().ControllerUnpublishVolume, request, request.Secrets, migrated)
	return err
}

// GetCapacity asks how much can still be created.
func (c Client) GetCapacity(ctx context.Context, request *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	return call(ctx, c, "GetCapacity", c.controller().GetCapacity, request, nil, false)
}

// NodeTopology returns where the driver's own node is, under --node-deployment.
func (c Client) NodeTopology(ctx context.Context) (map[string]string, error) {
	reply, err := call(ctx, c, "NodeGetInfo", csi.NewNodeClient(c.conn).NodeGetInfo, &csi.NodeGetInfoRequest{}, nil, false)
	return reply.GetAccessibleTopology().GetSegments(), err
}

// Expand grows a volume.
func (c Client) Expand(
	ctx context.Context, request *csi.ControllerExpandVolumeRequest, migrated bool,
) (*csi.ControllerExpandVolumeResponse, error) {
	return call(ctx, c, "ControllerExpandVolume", c.controller().ControllerExpandVolume, request, request.Secrets, migrated)
}

// Modify changes a volume's mutable parameters.
func (c Client) Modify(ctx context.Context, request *csi.ControllerModifyVolumeRequest) error {
	_, err := call(ctx, c, "ControllerModifyVolume", c.controller().ControllerModifyVolume, request, request.Secrets, false)
	return err
}

// ExpandsOnNode asks the node service, which a controller's socket may lack. It is not among the
// Capabilities, so that a driver is spared the question unless a volume is to grow.
func (c Client) ExpandsOnNode(ctx context.Context) (bool, error) {
	ask := csi.NewNodeClient(c.conn).NodeGetCapabilities
	reply, err := call(ctx, c, "NodeGetCapabilities", ask, &csi.NodeGetCapabilitiesRequest{}, nil, false)
	if CodeOf(err) == codes.Unimplemented {
		return false, nil
	}
	isExpand := func(capability *csi.NodeServiceCapability) bool {
		return capability.GetRpc().GetType() == csi.NodeServiceCapability_RPC_EXPAND_VOLUME
	}
	return slices.ContainsFunc(reply.GetCapabilities(), isExpand), err
}

func (c Client) groups() csi.GroupControllerClient { return csi.NewGroupControllerClient(c.conn) }

func withoutID(call string) error {
	return &Error{Call: call, Code: codes.Internal, Message: "the driver reported success without a snapshot ID"}
}

// CreateSnapshot returns the snapshot that the driver made or found.
func (c Client) CreateSnapshot(ctx context.Context, request *csi.CreateSnapshotRequest) (*csi.Snapshot, error) {
	const name = "CreateSnapshot"
	reply, err := call(ctx, c, name, c.controller().CreateSnapshot, request, request.Secrets, false)
	if err == nil && reply.GetSnapshot().GetSnapshotId() == "" {
		return nil, withoutID(name)
	}
	return reply.GetSnapshot(), err
}

// FindSnapshot looks a snapshot up. Some drivers ignore the filter, so only an entry with that ID counts.
// Some take a bare name, and answer with the whole ID.
func (c Client) FindSnapshot(ctx context.Context, id string, secrets map[string]string) (*csi.Snapshot, error) {
	const name = "ListSnapshots"
	reply, err := call(ctx, c, name, c.controller().ListSnapshots, &csi.ListSnapshotsRequest{SnapshotId: id, Secrets: secrets}, secrets, false)
	if err != nil {
		return nil, err
	}
	entries := reply.GetEntries()
	for _, entry := range entries {
		found := entry.GetSnapshot().GetSnapshotId()
		if found == id || len(entries) == 1 && strings.HasSuffix(found, "/"+id) {
			return entry.GetSnapshot(), nil
		}
	}
	return nil, &Error{Call: name, Code: codes.NotFound, Message: "the reply does not have snapshot " + id}
}

// DeleteSnapshot deletes a snapshot.
func (c Client) DeleteSnapshot(ctx context.Context, id string, secrets map[string]string) error {
	request := &csi.DeleteSnapshotRequest{SnapshotId: id, Secrets: secrets}
	_, err := call(ctx, c, "DeleteSnapshot", c.controller().DeleteSnapshot, request, secrets, false)
	return err
}

// CreateGroupSnapshot returns the group that the driver made or found.
func (c Client) CreateGroupSnapshot(ctx context.Context, request *csi.CreateVolumeGroupSnapshotRequest) (*csi.VolumeGroupSnapshot, error) {
	const name = "CreateVolumeGroupSnapshot"
	reply, err := call(ctx, c, name, c.groups().CreateVolumeGroupSnapshot, request, request.Secrets, false)
	if err == nil && reply.GetGroupSnapshot().GetGroupSnapshotId() == "" {
		return nil, withoutID(name)
	}
	return reply.GetGroupSnapshot(), err
}

// GetGroupSnapshot looks a group up.
func (c Client) GetGroupSnapshot(ctx context.Context, request *csi.GetVolumeGroupSnapshotRequest) (*csi.VolumeGroupSnapshot, error) {
	const name = "GetVolumeGroupSnapshot"
	reply, err := call(ctx, c, name, c.groups().GetVolumeGroupSnapshot, request, request.Secrets, false)
	if err == nil && reply.GetGroupSnapshot().GetGroupSnapshotId() == "" {
		return nil, withoutID(name)
	}
	return reply.GetGroupSnapshot(), err
}

// DeleteGroupSnapshot deletes a group with its members.
func (c Client) DeleteGroupSnapshot(ctx context.Context, request *csi.DeleteVolumeGroupSnapshotRequest) error {
	_, err := call(ctx, c, "DeleteVolumeGroupSnapshot", c.groups().DeleteVolumeGroupSnapshot, request, request.Secrets, false)
	return err
}
