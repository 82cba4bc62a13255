package wellknown

// What a restore needs to be finished or cancelled, and to tell the truth.
const (
	// AnnRestoringFrom, beside AnnRestoring on a PV, is the claim and the deadline that the PV had, as JSON.
	AnnRestoringFrom = Prefix + "restoring-from"
	// AnnReplacedBy, on the PV of a claim that a restore swaps out, is the restored PV and this one's policy, with a slash between them.
	AnnReplacedBy = Prefix + "replaced-by"
	// AnnStandsInFor, on a PV that holds another's volume while that PV is made again, is the PV to make, as JSON.
	AnnStandsInFor = Prefix + "stands-in-for"
	// AnnMaybeDeleted, on a PV, says that a DeleteVolume may have worked although the PV is still there.
	AnnMaybeDeleted = Prefix + "maybe-deleted"
)

// ReasonPVDeleted is the Warning on a claim whose PV has been deleted.
const ReasonPVDeleted = "PersistentVolumeDeleted"
