package place

import (
	"cmp"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"k8s.io/csi-translation-lib/plugins"
)

// driver is what is known of one driver, or of one way to use it.
//
// Drivers get renamed, so what follows from parameters goes by parameters. Only what follows from a handle goes by the name.
type driver struct {
	// recognises reports whether parameters, or a PV's attributes, are this driver's. The first row that does is the one.
	recognises func(Order) bool
	// path returns the path of a volume that it recognises. It is nil if deleting erases only what the handle names.
	path func(Order, origin) Path
	// location is the parameter that names a volume's storage, in place of the PV's name.
	location string
	// namesWhenEmpty says that an empty location is not the same as none.
	namesWhenEmpty bool
	// spelling has the placeholders that the driver replaces in location.
	spelling spelling
	// bases are the parameters that cannot make volumes of this row share, unless location does.
	bases []string
	// harmless are the parameters that cannot make volumes share, whichever driver has them.
	harmless []string
	// reuse is a parameter that, if true, has the driver return storage that exists.
	reuse string
	// expands starts the name of each parameter whose value the driver runs as a Go template.
	expands string

	// name is the driver's default name.
	name string
	// handle returns what all spellings of a handle have in common.
	handle func(string) string
	// same tells apart two volumes for which handle returns one text. It is nil if there are none.
	same func(a, b string) bool
	// onDeleteField is the field of a handle, between "#", that has the volume's onDelete. It is 0 if there is none.
	onDeleteField int
}

// drivers is never changed. The comment of each row names the repository on GitHub and the files that show its facts.
var drivers = [...]driver{
	// kubernetes-csi/csi-driver-smb, pkg/smb/controllerserver.go and nodeserver.go. It works as the next one does.
	{
		recognises: isSMB, path: smbPath, location: "subDir", spelling: metadataSpelling, bases: []string{"source", onDelete},
		name: "smb.csi.k8s.io", handle: smbHandle, onDeleteField: 3,
	},
	// democratic-csi/democratic-csi, src/driver/controller-nfs-client/index.js and controller-zfs-generic/index.js: its attribute
	// share is the volume's own directory. src/driver/index.js: idTemplate is in the driver's settings, and shows only in the handle.
	{recognises: hasAll("node_attach_driver", "server", "share"), path: exportPath},
	// kubernetes-csi/csi-driver-nfs, pkg/nfs/controllerserver.go and nodeserver.go. Keys have any case. The attributes are the
	// parameters with subDir filled in, by default with the PV's name. DeleteVolume takes all that it needs from the handle.
	{
		recognises: isNFS, path: nfsPath, location: "subDir", spelling: metadataSpelling, bases: []string{"server", "share", onDelete},
		name: "nfs.csi.k8s.io", handle: nfsHandle, onDeleteField: 4,
	},
	// kubernetes-sigs/azurefile-csi-driver, pkg/azurefile/controllerserver.go and azurefile.go. DeleteVolume deletes the whole share,
	// whatever folderName says. The attributes are the parameters, with shareName not filled in.
	{
		recognises: hasAll("shareName"), path: azurePath("share", "shareName"), location: "shareName", spelling: metadataSpelling,
		harmless: []string{"folderName", "shareNamePrefix"},
		name:     plugins.AzureFileDriverName, handle: azureHandle,
	},
	// kubernetes-sigs/blob-csi-driver, pkg/blob/controllerserver.go and blob.go. The attributes always have containerName.
	{
		recognises: hasAll("containerName"), path: azurePath("container", "containerName"), location: "containerName",
		spelling: metadataSpelling, harmless: []string{"containerNamePrefix"},
		name: "blob.csi.azure.com", handle: azureHandle,
	},
	// kubernetes-sigs/aws-efs-csi-driver, pkg/driver/controller.go and node.go. The attributes say nothing of the directory, which
	// is deleted if the driver has --delete-access-point-root-dir. reuseAccessPoint gives claims of one name one handle.
	{
		recognises: isFixedEFS, path: efsPath, location: "subPathPattern", spelling: efsSpelling, bases: []string{"basePath", "fileSystemId"},
		namesWhenEmpty: true, reuse: "reuseAccessPoint",
		name: "efs.csi.aws.com", handle: efsHandle,
	},
	// By default it adds a UUID to the pattern.
	{recognises: isEFS, bases: []string{"subPathPattern", "basePath", "fileSystemId"}},
	// kubernetes-sigs/alibaba-cloud-csi-driver, pkg/nas/subpath_controller.go and sharepath_controller.go. A volume is a directory
	// of its own below path, or is never deleted.
	{recognises: hasAny("volumeAs", "containerNetworkFileSystem"), bases: []string{"server", "path"}},
	// seaweedfs/seaweedfs-csi-driver, pkg/driver/controllerserver.go and mounter.go. With path, all volumes have it as their handle.
	{
		recognises: isSeaweed, path: seaweedPath, location: "path", bases: []string{"parentDir"},
		name: "seaweedfs-csi-driver", handle: seaweedHandle,
	},
	// kubernetes-sigs/azuredisk-csi-driver, pkg/azureutils/azure_disk_utils.go and pkg/azuredisk/controllerserver.go.
	// Volumes of one diskName have one handle. Azure's IDs have any case.
	{
		recognises: hasAll("diskName"), location: "diskName", spelling: metadataSpelling, harmless: []string{"skuName"},
		name: plugins.AzureDiskDriverName, handle: strings.ToLower,
	},
	// kubernetes-sigs/gcp-compute-persistent-disk-csi-driver, pkg/parameters/constants.go, pkg/gce-pd-csi-driver/controller.go and
	// pkg/gce-cloud-provider/compute/gce-compute.go. kubernetes/csi-translation-lib, plugins/gce_pd.go.
	{
		harmless: []string{"replication-type", "disk-encryption-kms-key", "provisioned-iops-on-create", "provisioned-throughput-on-create"},
		name:     plugins.GCEPDDriverName, handle: path.Base, same: sameGCEDisk,
	},
	// kubernetes-sigs/vsphere-csi-driver, pkg/csi/service/vanilla/controller.go and common/constants.go.
	{harmless: []string{"storagePolicyName", "datastoreURL"}},
	// kubernetes-sigs/aws-ebs-csi-driver, pkg/driver/constants.go, controller_modify_volume.go and pkg/util/template/template.go.
	{harmless: []string{"type", "iops", "iopsPerGB", "throughput", "encrypted", "kmsKeyId"}, expands: "tagSpecification"},
	// ceph/ceph-csi, internal/rbd/rbd_util.go and internal/cephfs/store/volumeoptions.go.
	{harmless: []string{"volumeNamePrefix"}},
	// kubernetes/cloud-provider-openstack, pkg/csi/cinder/controllerserver.go and pkg/csi/manila/controllerserver.go.
	{harmless: []string{"availability", "appendShareMetadata"}},
	// longhorn/longhorn, examples/storageclass.yaml.
	{harmless: []string{"numberOfReplicas", "diskSelector", "nodeSelector"}},
	// topolvm/topolvm, constants.go.
	{harmless: []string{"topolvm.io/device-class"}},
}

// The placeholders of the drivers of the Kubernetes project, and those of EFS.
var (
	metadataSpelling = spelling{
		claimName: "${pvc.metadata.name}", claimNamespace: "${pvc.metadata.namespace}", volumeName: "${pv.metadata.name}",
	}
	efsSpelling = spelling{claimName: "${.PVC.name}", claimNamespace: "${.PVC.namespace}", volumeName: "${.PV.name}"}
)

// onDelete is a parameter of csi-driver-nfs and csi-driver-smb.
const onDelete = "onDelete"

// Fate is what the deletion of a volume does with its data. Its values are those of onDelete.
type Fate string

const (
	// Erased is the default.
	Erased Fate = ""
	// Retained leaves the data where it is.
	Retained Fate = "retain"
	// Archived renames the directory. A second call for it fails for good, and with
	// --remove-archived-volume-path first erases the archive.
	Archived Fate = "archive"
)

func parseFate(mode string) Fate {
	if fate := Fate(strings.ToLower(mode)); fate == Retained || fate == Archived {
		return fate
	}
	return Erased
}

func hasAll(keys ...string) func(Order) bool {
	return func(o Order) bool { return !slices.ContainsFunc(keys, func(key string) bool { return !o.has(key) }) }
}

func hasAny(keys ...string) func(Order) bool {
	return func(o Order) bool { return slices.ContainsFunc(keys, o.has) }
}

func isNFS(o Order) bool { return o.has("subDir") || o.has("server") && o.has("share") }

func nfsPath(o Order, from origin) Path {
	return newPath("dir", host(o.get("server")), o.get("share"), o.subDir(from, o.get("share")))
}

func exportPath(o Order, _ origin) Path { return newPath("dir", host(o.get("server")), o.get("share")) }

// subDir returns a volume's directory below the share.
func (o Order) subDir(from origin, share string) string {
	switch {
	case o.has("subDir"):
		// The handle does not escape its separator, so DeleteVolume erases what comes before the first one.
		erased, _, _ := strings.Cut(metadataSpelling.fill(o.get("subDir"), o.told()), "#")
		return erased
	case from == fromStaticPV, from == fromPV && path.Base(share) == o.Volume:
		return ""
	}
	return o.Volume
}

// host returns one spelling of a server's name or address. It cannot know that a name has an address.
func host(server string) string {
	server = strings.TrimSuffix(strings.ToLower(strings.Trim(server, "/[]")), ".")
	if address, err := netip.ParseAddr(server); err == nil {
		return address.String()
	}
	return server
}

// nfsHandle reads "server#share#subDir#pv#onDelete", and the older "server/share/subDir".
func nfsHandle(handle string) string {
	if fields := strings.Split(handle, "#"); len(fields) >= 3 {
		return path.Join(host(fields[0]), path.Join("/", fields[1], fields[2]))
	}
	if server, directory, found := strings.Cut(handle, "/"); found {
		return path.Join(host(server), path.Join("/", directory))
	}
	return handle
}

func isSMB(o Order) bool {
	source := o.get("source")
	return strings.HasPrefix(smbSpelling(source), "//") || source != "" && o.has("subDir") && !o.has("server")
}

func smbPath(o Order, from origin) Path {
	server, share, _ := strings.Cut(strings.TrimLeft(smbSpelling(o.get("source")), "/"), "/")
	return newPath("smb", host(server), share, smbSpelling(o.subDir(from, share)))
}

// smbSpelling folds case, as most SMB servers do.
func smbSpelling(text string) string { return strings.ToLower(strings.ReplaceAll(text, `\`, "/")) }

// smbHandle reads "server/share#subDir#pv#onDelete".
func smbHandle(handle string) string {
	if fields := strings.Split(smbSpelling(handle), "#"); len(fields) >= 2 {
		return path.Join("/", fields[0], fields[1])
	}
	return handle
}

// azurePath leaves out the storage account. A class or a static PV need not name it: the driver then picks one or reads it from a
// Secret, and does not add it to the attributes. So a path with the account would miss the same share without it.
func azurePath(kind, key string) func(Order, origin) Path {
	return func(o Order, _ origin) Path {
		return newPath(kind, strings.ToLower(metadataSpelling.fill(o.get(key), o.told())))
	}
}

// azureHandle reads "group#account#share#...". An in-tree PV may lack the group, and an account's name is unique without it.
func azureHandle(handle string) string {
	if fields := strings.Split(handle, "#"); len(fields) >= 3 && fields[1] != "" && fields[2] != "" {
		return strings.ToLower("#" + fields[1] + "#" + fields[2])
	}
	return handle
}

func isEFS(o Order) bool {
	return o.has("subPathPattern") || o.has("provisioningMode") && o.has("fileSystemId")
}

// isFixedEFS counts an empty pattern too, which makes basePath every volume's directory.
func isFixedEFS(o Order) bool {
	_, hasPattern := o.Parameters["subPathPattern"]
	isUnique, notBool := strconv.ParseBool(o.Parameters["ensureUniqueDirectory"])
	return hasPattern && !isUnique && notBool == nil
}

func efsPath(o Order, _ origin) Path {
	directory := efsSpelling.fill(o.Parameters["subPathPattern"], o.told())
	// This driver replaces a name that it is not told with nothing.
	for _, text := range efsSpelling {
		directory = strings.ReplaceAll(directory, text, "")
	}
	fileSystem := cmp.Or(o.get("fileSystemId"), o.get("fileSystemIdConfigRef"), o.get("fileSystemIdSecretRef"))
	return newPath("efs", fileSystem, o.Parameters["basePath"], directory)
}

// efsHandle reads "efs:fileSystem:path:accessPoint", of which older releases lack the first field. The path is below the access point.
func efsHandle(handle string) string {
	handle = strings.TrimPrefix(handle, "efs:")
	fields := strings.Split(handle, ":")
	if len(fields) == 3 && fields[2] != "" {
		return fields[0] + "::" + fields[2]
	}
	return handle
}

func isSeaweed(o Order) bool {
	return o.has("parentDir") && o.has("volumeName") || o.has("path") && !o.has("server")
}

// seaweedPath does not take a class's path as proof: for other drivers, such a parameter is what their volumes go below.
// It has the form of pathByClaim, which a class with a template for path gets.
func seaweedPath(o Order, from origin) Path {
	switch {
	case from == fromPV && o.has("parentDir") && o.has("volumeName"):
		return newPath(kindParameter, "path", o.get("parentDir"), o.get("volumeName"))
	case from == fromStaticPV:
		return newPath(kindParameter, "path", cmp.Or(o.get("path"), o.get("parentDir")+"/"+o.get("volumeName")))
	}
	return ""
}

// seaweedHandle reads a path, and the older name of a bucket.
func seaweedHandle(handle string) string {
	if path.IsAbs(handle) {
		return path.Clean(handle)
	}
	return path.Join("/buckets", handle)
}

// sameGCEDisk reads "projects/P/zones/Z/disks/NAME" of one name. The translation of an in-tree PV may not know the project or the
// zone. To delete a multi-zone volume deletes the disks of its name in all zones.
func sameGCEDisk(a, b string) bool {
	const project, zone, fields = 1, 3, 6
	x, y := strings.Split(a, "/"), strings.Split(b, "/")
	if len(x) != fields || len(y) != fields {
		return a == b
	}
	matches := func(field int, wildcards ...string) bool {
		return x[field] == y[field] || slices.Contains(wildcards, x[field]) || slices.Contains(wildcards, y[field])
	}
	return matches(project, plugins.UnspecifiedValue) && matches(zone, plugins.UnspecifiedValue, "multi-zone")
}
