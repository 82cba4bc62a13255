package wellknown

// Names of ClassPlaceWithSource.
const (
	// AnnTopology, on a VolumeSnapshotContent, says where its snapshot can be restored: topology
	// labels as in "zone=a,rack=1", with ";" between alternatives. It holds for any copy of the content too.
	AnnTopology = Prefix + "topology"
	// AnnTakenBy, on a claim under --node-deployment, is the claim's UID and the node whose sidecar makes the copy.
	AnnTakenBy = Prefix + "taken-by"

	// ReasonPlacedWithSource tells a claim where its volume is, and what that means for its pod.
	ReasonPlacedWithSource = "PlacedWithSource"
)
