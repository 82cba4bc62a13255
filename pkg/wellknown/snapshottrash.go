package wellknown

// Names of the trash for snapshots. A VolumeSnapshotContent also has AnnDeleteAfter, AnnDeleteAt,
// AnnWaited and AnnMarkedFor as a PV does, and AnnVolumeHandle for its source if it is a copy.
const (
	// LabelClassDeleteAfter (on a snapshot content): Its class's last value, which counts once that class or its key is gone. It is a
	// label, because snapshot-controller's writes can erase annotations.
	LabelClassDeleteAfter = AnnClassDeleteAfter
	// AnnRestoredFrom (on a snapshot content): What this restored content replaces, and whether its data needs a check, as JSON.
	AnnRestoredFrom = Prefix + "restored-from"

	// ReasonSnapshotTrashed (Normal on a snapshot content): The snapshot is in the trash, and the message says until when.
	ReasonSnapshotTrashed = "SnapshotTrashed"
	// ReasonSnapshotTrashFailed (Warning on a snapshot content): Its class's ClassDeleteAfter is mistyped, or is on a class of groups.
	ReasonSnapshotTrashFailed = "SnapshotTrashFailed"
)
