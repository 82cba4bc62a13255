package testdriver

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Habit is a set of ways in which widely used drivers depart from the CSI spec. A call shows
// the habits of the driver and those that its class lists in [ParamHabits].
//
// More habits need only a parameter: [ParamSubDir], [ParamServer], [ParamOnDelete] and [ParamReuse].
// And the source of a clone or restore is checked before the name, as Ceph RBD does, unless [NameBeforeSource] is set.
type Habit uint

// The habits.
const (
	// KeyedOnClaim gives claims of one namespace and name the same volume, with nothing in the class
	// to show it, as democratic-csi can. It needs --extra-create-metadata.
	KeyedOnClaim Habit = 1 << iota
	// AbortedForErrors answers a create with Aborted instead of PermissionDenied, ResourceExhausted,
	// Internal or Unknown, as AWS EBS does. That goes for injected errors too.
	AbortedForErrors
	// AbortedWhileWorking answers the first create of a name in a zone with Aborted, as OpenEBS LVM does.
	// The next finds the volume or, if the zone is full, gets ResourceExhausted.
	AbortedWhileWorking
	// UnavailableWhenFull answers a create in a full zone with Unavailable, as GCE PD does.
	UnavailableWhenFull
	// RefusesInPassing answers the second create of a name with NotFound and the third with
	// InvalidArgument, whether or not the volume exists, as EBS and CephFS do for a passing fault.
	RefusesInPassing
	// FailsAfterCreating answers the call that makes a volume with Internal, as EBS and GCE PD can. The next
	// call gets ResourceExhausted, and so do later ones for as long as [Driver.SetQuota] is used up.
	FailsAfterCreating
	// NamesPerZone makes a second volume when a name is sent again for another zone.
	NamesPerZone
	// MissingFromList leaves volumes out of ListVolumes, as vSphere can.
	MissingFromList
	// ListsFirstNode lists only the first node of a shared volume, as vSphere does.
	ListsFirstNode
	// NameBeforeSource finds an existing volume even if its source is gone, as the spec asks.
	NameBeforeSource
	// HandleFromClaim makes the handle "NAMESPACE-CLAIM", as democratic-csi does with an idTemplate. Unlike under
	// KeyedOnClaim the handle comes back after a deletion, and a create does not wait for a delete of it that is running.
	// It needs --extra-create-metadata.
	HandleFromClaim
	// HandleFromPath makes [ParamPath] the handle of all volumes of a class, as SeaweedFS does.
	HandleFromPath
	// AbortedWhileCloning answers the create that starts a clone or restore with Aborted, as CephFS does,
	// and so the later ones until [Driver.SetCloneTime] has passed.
	AbortedWhileCloning
	// AbortedForBusySource answers a clone or restore with Aborted while another from that source is running, as Ceph RBD does.
	AbortedForBusySource
	// InternalForErrors answers Internal for a missing pool and for a call that the driver does not offer, as ceph-csi does.
	InternalForErrors
	// NeedsSecret answers Internal to a call without a Secret that creates, expands or deletes, as ceph-csi does.
	NeedsSecret
	// MakesBeforeNotFound makes a volume before it finds that the source is missing, as democratic-csi does.
	MakesBeforeNotFound
	// PadsNodeIDs lists an empty ID before each node of a volume, as GCE PD does.
	PadsNodeIDs
	// ListsOnlyAttached leaves a volume out of ListVolumes unless it is published, as vSphere does.
	ListsOnlyAttached
	// ListsInUpperCase lists the IDs of volumes, snapshots and nodes in capitals, as Azure Disk does with a part of them.
	ListsInUpperCase
	// ListsWithPool lists the IDs of volumes and snapshots after "pool/".
	ListsWithPool
	// ListsWithNewLabel lists a volume's ID with another text after its first dash, as Linode does once a volume is renamed.
	ListsWithNewLabel
	// AlwaysGivesToken ends each list with one more token and answers Aborted to it, as Azure Disk does for snapshots.
	AlwaysGivesToken
	// ListsFirstPage gives no token, however much is left, as csi-driver-host-path does for volumes.
	ListsFirstPage
	// GetsAnyVolume answers ControllerGetVolume for a volume that does not exist too, as csi-driver-host-path does.
	GetsAnyVolume
	// HidesBackups never lists a snapshot whose [ParamType] is "backup", not even by its ID, as Cinder does.
	HidesBackups
	// ListsPublicSnapshots lists [PublicSnapshots] large snapshots of other accounts too, as AWS EBS does.
	ListsPublicSnapshots
	// ZonalHandles makes the handle "projects/p/zones/a/disks/NAME", as GCE PD does.
	ZonalHandles
	// NumberedHandles makes the handle "NUMBER-NAME", as Linode does.
	NumberedHandles
)

// PublicSnapshots is more than the audit's report holds.
const PublicSnapshots = 1100

// The parameters that the driver understands.
const (
	// ParamHabits adds habits for the volumes of one class. Its value is a [Habit.String].
	ParamHabits = "habits"
	// ParamSubDir names the volume's directory, as in csi-driver-nfs. A create adopts an existing directory,
	// each name gets its own handle, and every delete of a handle removes the directory and all under it.
	// With --extra-create-metadata, ${pvc.metadata.name}, ${pvc.metadata.namespace} and ${pv.metadata.name} are replaced.
	ParamSubDir = "subDir"
	// ParamServer and ParamShare say where that directory is. With a server the driver answers as csi-driver-nfs does:
	// the handle is "SERVER#SHARE#DIRECTORY#NAME#ONDELETE", the directory is by default the volume's name, and
	// the volume's context has the parameters, with the directory filled in.
	ParamServer = "server"
	ParamShare  = "share"
	// ParamOnDelete, if "retain", makes a delete succeed and leave the directory as it is.
	ParamOnDelete = "onDelete"
	// ParamPath is the handle under [HandleFromPath].
	ParamPath = "path"
	// ParamPool makes a create fail if [Driver.SetMissingPools] has it.
	ParamPool = "pool"
	// ParamReuse, if "true", gives claims of one name the same volume, whatever their namespace,
	// as AWS EFS does. It needs --extra-create-metadata.
	ParamReuse = "reuseAccessPoint"
	// ParamForbidden, with any value, makes a create fail with PermissionDenied.
	ParamForbidden = "forbidden"
	// ParamType, if "backup" in a snapshot's class, starts the snapshot's ID with that word.
	ParamType = "type"
)

// The parameters that --extra-create-metadata adds.
const (
	paramClaimName      = "csi.storage.k8s.io/pvc/name"
	paramClaimNamespace = "csi.storage.k8s.io/pvc/namespace"
	paramPVName         = "csi.storage.k8s.io/pv/name"
)

func habitsByName() map[string]Habit {
	return map[string]Habit{
		"keyed-on-claim":          KeyedOnClaim,
		"aborted-for-errors":      AbortedForErrors,
		"aborted-while-working":   AbortedWhileWorking,
		"unavailable-when-full":   UnavailableWhenFull,
		"refuses-in-passing":      RefusesInPassing,
		"fails-after-creating":    FailsAfterCreating,
		"names-per-zone":          NamesPerZone,
		"missing-from-list":       MissingFromList,
		"lists-first-node":        ListsFirstNode,
		"name-before-source":      NameBeforeSource,
		"handle-from-claim":       HandleFromClaim,
		"handle-from-path":        HandleFromPath,
		"aborted-while-cloning":   AbortedWhileCloning,
		"aborted-for-busy-source": AbortedForBusySource,
		"internal-for-errors":     InternalForErrors,
		"needs-secret":            NeedsSecret,
		"makes-before-not-found":  MakesBeforeNotFound,
		"pads-node-ids":           PadsNodeIDs,
		"lists-only-attached":     ListsOnlyAttached,
		"lists-in-upper-case":     ListsInUpperCase,
		"lists-with-pool":         ListsWithPool,
		"lists-with-new-label":    ListsWithNewLabel,
		"always-gives-token":      AlwaysGivesToken,
		"lists-first-page":        ListsFirstPage,
		"gets-any-volume":         GetsAnyVolume,
		"hides-backups":           HidesBackups,
		"lists-public-snapshots":  ListsPublicSnapshots,
		"zonal-handles":           ZonalHandles,
		"numbered-handles":        NumberedHandles,
	}
}

// HabitNames returns the name of every habit, sorted.
func HabitNames() []string { return slices.Sorted(maps.Keys(habitsByName())) }

// ParseHabits reads names that are separated by commas.
func ParseHabits(text string) (Habit, error) {
	var habits Habit
	for name := range strings.SplitSeq(text, ",") {
		habit, known := habitsByName()[name]
		if !known && name != "" {
			return 0, fmt.Errorf("the habit %q is not one of: %s", name, strings.Join(HabitNames(), ", "))
		}
		habits |= habit
	}
	return habits, nil
}

// String is what [ParseHabits] reads.
func (h Habit) String() string {
	absent := func(name string) bool { return !h.has(habitsByName()[name]) }
	return strings.Join(slices.DeleteFunc(HabitNames(), absent), ",")
}

func (h Habit) has(habit Habit) bool { return h&habit != 0 }

// SetHabits replaces the driver's habits. Those of classes stay.
func (d *Driver) SetHabits(habits Habit) { d.habits.Store(uint64(habits)) }

// habitsFor adds the habits that a class lists to the driver's. A create has refused a list that is not valid.
func (d *Driver) habitsFor(parameters map[string]string) Habit {
	ofClass, _ := ParseHabits(parameters[ParamHabits])
	return Habit(d.habits.Load()) | ofClass
}

// SetQuota limits the number of volumes. Past it a create gets ResourceExhausted. Zero is no limit.
func (d *Driver) SetQuota(volumes int) {
	d.mustTransact(func(s *state) { s.Quota = volumes })
}

// SetFull replaces the zones that have no room for a new volume, where a create gets ResourceExhausted.
// A zone is any value of a topology segment, so it may stand for a node.
func (d *Driver) SetFull(zones ...string) {
	d.mustTransact(func(s *state) { s.Full = slices.Clone(zones) })
}

// reword gives an error the code that the driver's habits choose.
func (d *Driver) reword(c Call, err error) error {
	if status.Code(err) == codes.Unimplemented && d.habitsOf(c).has(InternalForErrors) {
		return status.Error(codes.Internal, status.Convert(err).Message())
	}
	r, isCreate := c.Request.(*csi.CreateVolumeRequest)
	if !isCreate || !d.habitsFor(r.Parameters).has(AbortedForErrors) {
		return err
	}
	switch status.Code(err) {
	case codes.PermissionDenied, codes.ResourceExhausted, codes.Internal, codes.Unknown:
		return status.Error(codes.Aborted, status.Convert(err).Message())
	default:
		return err
	}
}
