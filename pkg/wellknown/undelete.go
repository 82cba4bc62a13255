package wellknown

// What a restore needs to be finished or cancelled, and to tell the truth.
const (
	// AnnRestoringFrom (on a PV): Beside AnnRestoring, the claim and the deadline that the PV had, as JSON.
	AnnRestoringFrom = Prefix + "restoring-from"
	// AnnReplacedBy (on a PV): Its claim is swapped out by `restore --replace`. The value is the restored PV and this one's policy, with
	// a slash between them.
	AnnReplacedBy = Prefix + "replaced-by"
	// AnnStandsInFor (on a PV): It holds another PV's volume while a restore makes that PV again. The value is the PV to make, as JSON.
	AnnStandsInFor = Prefix + "stands-in-for"
	// AnnMaybeDeleted (on a PV): A DeleteVolume may have worked, although the PV is still there.
	AnnMaybeDeleted = Prefix + "maybe-deleted"
)

// ReasonPVDeleted (Warning on a claim): Its PV was deleted, and goes when the claim does. Do not delete the claim: run `kubectl
// outrigger restore` on it.
const ReasonPVDeleted = "PersistentVolumeDeleted"
