package wellknown

// Names of ClassPlaceWithSource.
const (
	// AnnTopology (on a snapshot content): Where its snapshot can be restored: node labels as in `zone=a,rack=1`, with `;` between
	// alternatives. It holds for any copy of the content too. You may set it. Outrigger writes none over 8 KiB.
	AnnTopology = Prefix + "topology"
	// AnnTakenBy (on a claim): Under `--node-deployment`, the claim's UID and the node whose sidecar makes the clone or the restore.
	// With `none/` before the node, no sidecar has taken it yet, and that node's says why.
	AnnTakenBy = Prefix + "taken-by"

	// ReasonPlacedWithSource (Normal on a claim): Where the clone or the restore is, and what to check if its pod stays Pending.
	ReasonPlacedWithSource = "PlacedWithSource"
)
