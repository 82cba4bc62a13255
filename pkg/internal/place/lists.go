package place

import (
	"path"
	"slices"
	"strings"

	"k8s.io/csi-translation-lib/plugins"
)

// Lists is what is known of one driver's ListVolumes, ListSnapshots and ControllerGetVolume. The zero value claims nothing.
type Lists struct {
	name string
	// listed returns what a PV's handle has in common with the one in the list, and whether there always is such a thing.
	listed func(string) (string, bool)
	// isMachineDisk tells the disks that the machines themselves run on, which no PV is meant to name.
	isMachineDisk func(handle string, nodeIDs []string) bool

	// ValidatesExistence says that ValidateVolumeCapabilities answers NotFound for a volume that is gone, and for nothing else.
	ValidatesExistence bool
	// OmitsDetached and OmitsInTree say which volumes are never listed.
	OmitsDetached, OmitsInTree bool
	// OmitsLeaks says that a volume without a PV is not listed as a rule.
	OmitsLeaks bool
	// FindsEverySnapshot says that ListSnapshots, given an ID, has no entry only if that snapshot is gone.
	FindsEverySnapshot bool
	// HasPublicSnapshots says that the list has those of other accounts too.
	HasPublicSnapshots bool
}

// lists continues the table of drivers, and is never changed. Each comment names the repository on GitHub and the files with the facts.
//
// These need no row. ceph/ceph-csi (internal/rbd and internal/cephfs) and kubernetes-csi/csi-driver-nfs (pkg/nfs/controllerserver.go)
// list nothing. democratic-csi/democratic-csi lists, and has ControllerGetVolume, in src/driver/controller-zfs and freenas/api.js, and
// has neither in controller-client-common and controller-synology.
var lists = [...]Lists{
	// kubernetes-sigs/gcp-compute-persistent-disk-csi-driver, pkg/gce-pd-csi-driver/controller.go and
	// pkg/gce-cloud-provider/compute/gce-compute.go. It lists every disk of its project and region without a size, a multi-zone volume
	// beside its disks, and an empty ID for each node. A second list makes the first one's token Aborted.
	{
		name: plugins.GCEPDDriverName, listed: always(path.Base), isMachineDisk: hasItsMachinesName,
		ValidatesExistence: true, FindsEverySnapshot: true,
	},
	// kubernetes-sigs/vsphere-csi-driver, pkg/csi/service/vanilla/controller.go. It lists one node of a shared volume, and an in-tree
	// disk by its path, or by its UUID if its cache lacks the path. ValidateVolumeCapabilities does not look for the volume.
	{
		name: plugins.VSphereDriverName, listed: func(handle string) (string, bool) { return handle, !strings.HasSuffix(handle, ".vmdk") },
		OmitsDetached: true, OmitsLeaks: true,
	},
	// kubernetes-sigs/azuredisk-csi-driver, pkg/azuredisk/controllerserver.go and pkg/azureutils/azure_snapshot_utils.go. It lists only
	// the disks of CSI PVs, in Azure's letter case. ValidateVolumeCapabilities answers NotFound for any error. Every page of snapshots
	// has a token, and the one past the end gets Aborted.
	{name: plugins.AzureDiskDriverName, listed: always(strings.ToLower), OmitsInTree: true, OmitsLeaks: true, FindsEverySnapshot: true},
	// kubernetes-sigs/aws-ebs-csi-driver, pkg/driver/controller.go and pkg/cloud/cloud.go. It lists no volumes, and asks for snapshots
	// without naming an owner.
	{name: plugins.AWSEBSDriverName, FindsEverySnapshot: true, HasPublicSnapshots: true},
	// kubernetes/cloud-provider-openstack, pkg/csi/cinder/controllerserver.go. It lists the whole project, and nothing in an entry tells
	// a server's root disk. ListSnapshots never has a snapshot of "type: backup", not even by its ID.
	{name: plugins.CinderDriverName, isMachineDisk: func(_ string, nodeIDs []string) bool { return len(nodeIDs) > 0 }},
	// linode/linode-blockstorage-csi-driver, internal/driver/controllerserver.go and pkg/linode-volumes/utils.go.
	// A handle is "ID-label". Only the ID counts, and the list has the present label.
	{name: "linodebs.csi.linode.com", listed: always(beforeDash)},
	// hetznercloud/csi-driver, internal/driver/controller.go. It lists the whole project in one page, without nodes.
	{name: "csi.hetzner.cloud", ValidatesExistence: true},
	// digitalocean/csi-digitalocean, driver/controller.go. It lists the volumes of its region.
	{name: "dobs.csi.digitalocean.com", ValidatesExistence: true, FindsEverySnapshot: true},
	// kubernetes-csi/csi-driver-host-path, pkg/hostpath/controllerserver.go and pkg/state/state.go. Its list of volumes ends after one
	// page, and ControllerGetVolume answers for a volume that is gone too.
	{name: "hostpath.csi.k8s.io", ValidatesExistence: true, FindsEverySnapshot: true},
}

func always(spell func(string) string) func(string) (string, bool) {
	return func(handle string) (string, bool) { return spell(handle), true }
}

func beforeDash(handle string) string {
	before, _, _ := strings.Cut(handle, "-")
	return before
}

// hasItsMachinesName goes by GCE's default name for a boot disk.
func hasItsMachinesName(handle string, nodeIDs []string) bool {
	return len(nodeIDs) == 1 && path.Base(nodeIDs[0]) == path.Base(handle)
}

// ListsOf returns the row of the driver with that name, or an empty one.
func ListsOf(driver string) Lists {
	for _, row := range lists {
		if row.name == driver {
			return row
		}
	}
	return Lists{}
}

// IsMachineDisk reports whether a listed volume that is published to those nodes may be a machine's own disk.
func (l Lists) IsMachineDisk(handle string, nodeIDs []string) bool {
	return l.isMachineDisk != nil && l.isMachineDisk(handle, nodeIDs)
}

// ComparableHandle returns a key that a PV's handle shares with the one in the driver's list. Different volumes can have one key:
// ask [SameVolume]. It reports false if the list may have a handle with which the PV's has nothing in common.
func ComparableHandle(driver, handle string) (_ string, comparable bool) {
	if listed := ListsOf(driver).listed; listed != nil {
		return listed(handle)
	}
	return handle, true
}

// SameVolume reports whether the table takes two handles for one volume. Unlike [SameHandle], it keeps apart two that share their storage.
func SameVolume(driver, a, b string) bool {
	keyOfA, _ := ComparableHandle(driver, a)
	keyOfB, _ := ComparableHandle(driver, b)
	same := named(driver).same
	return a != "" && keyOfA == keyOfB && (same == nil || same(a, b))
}

// Resembles reports whether two IDs of any driver may be one in two spellings: they differ in letter case, or one has a part more.
func Resembles(a, b string) bool {
	a, b = strings.ToLower(a), strings.ToLower(b)
	return a != "" && b != "" && (a == b || slices.Contains(Shortenings(a), b) || slices.Contains(Shortenings(b), a))
}

// Shortenings returns what comes before and what comes after each separator of an ID.
func Shortenings(id string) (all []string) {
	for i := range len(id) {
		if strings.IndexByte("/:#@|", id[i]) >= 0 {
			all = append(all, id[:i], id[i+1:])
		}
	}
	return all
}
