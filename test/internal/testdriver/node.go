package testdriver

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// node bind-mounts volumes for real pods, which needs CAP_SYS_ADMIN.
type node struct {
	csi.UnimplementedNodeServer
	d        *Driver
	endpoint Endpoint
}

func (n node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	reply := &csi.NodeGetInfoResponse{NodeId: n.endpoint.NodeID}
	if len(n.endpoint.Topology) > 0 {
		reply.AccessibleTopology = &csi.Topology{Segments: n.endpoint.Topology}
	}
	return reply, nil
}

func (n node) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	if n.d.has(CapNodeExpand) {
		rpc := &csi.NodeServiceCapability_RPC{Type: csi.NodeServiceCapability_RPC_EXPAND_VOLUME}
		reply.Capabilities = []*csi.NodeServiceCapability{{Type: &csi.NodeServiceCapability_Rpc{Rpc: rpc}}}
	}
	return reply, nil
}

func (n node) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if err := n.d.admit(0, field{"volume_id", r.VolumeId != ""}, field{"target_path", r.TargetPath != ""},
		field{"a mount capability", r.VolumeCapability.GetMount() != nil}); err != nil {
		return nil, err
	}
	source := n.d.Path(r.VolumeId)
	return &csi.NodePublishVolumeResponse{}, n.d.withVolume(r.VolumeId, func(v *Volume) error {
		if _, ok := v.Published[n.endpoint.NodeID]; n.d.has(CapPublish) && !ok {
			return status.Errorf(codes.FailedPrecondition, "volume %s is not published to %s", v.ID, n.endpoint.NodeID)
		}
		if err := bindMount(source, r.TargetPath, r.Readonly); err != nil {
			return status.Errorf(codes.Internal, "mount volume %s: %v", v.ID, err)
		}
		return nil
	})
}

func bindMount(source, target string, readOnly bool) error {
	if err := errors.Join(os.MkdirAll(source, 0o777), os.MkdirAll(target, 0o750)); err != nil {
		return err
	}
	from, fromErr := os.Stat(source)
	to, toErr := os.Stat(target)
	if err := errors.Join(fromErr, toErr); err != nil || os.SameFile(from, to) {
		return err
	}
	// The umask must not keep a pod that is not root from writing. The setgid bit tells the kubelet that it has applied an fsGroup.
	if err := os.Chmod(source, from.Mode()|0o777); err != nil {
		return err
	}
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil || !readOnly {
		return err
	}
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func (n node) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if err := n.d.admit(0, field{"volume_id", r.VolumeId != ""}, field{"target_path", r.TargetPath != ""}); err != nil {
		return nil, err
	}
	// Removing a mount point is refused, so a target that is not mounted needs no privilege.
	err := os.Remove(r.TargetPath)
	if errors.Is(err, unix.EBUSY) {
		if err = unix.Unmount(r.TargetPath, 0); err == nil {
			err = os.Remove(r.TargetPath)
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, status.Errorf(codes.Internal, "unmount %s: %v", r.TargetPath, err)
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}
