package wellknown

// Names of the trash for snapshots. A VolumeSnapshotContent also has AnnDeleteAfter, AnnDeleteAt,
// AnnWaited and AnnMarkedFor as a PV does, and AnnVolumeHandle for its source if it is a copy.
const (
	// LabelClassDeleteAfter, on a content, is its class's last value. It counts once that class or its key is gone.
	// It is a label, because snapshot-controller's writes can erase annotations.
	LabelClassDeleteAfter = AnnClassDeleteAfter
	// AnnRestoredFrom, on a content that the plugin made, says in JSON what it replaces, and whether the data is in doubt.
	AnnRestoredFrom = Prefix + "restored-from"

	// ReasonSnapshotTrashed says that a deleted snapshot is kept until a deadline.
	ReasonSnapshotTrashed = "SnapshotTrashed"
	// ReasonSnapshotTrashFailed says that a delete-after cannot be followed.
	ReasonSnapshotTrashFailed = "SnapshotTrashFailed"
)
