package wellknown

// Names that the recycler writes.
const (
	// AnnWiping, on a PV, is the UID of the scratch claim that the recycler gave it to.
	AnnWiping = Prefix + "wiping"
	// AnnWiped, on a PV, is the UID of the scratch claim through which it was wiped.
	// It counts only while the PV's claimRef has that UID.
	AnnWiped = Prefix + "wiped"
	// LabelRecycler marks scratch claims and wiping pods. Its value is the driver's name.
	LabelRecycler = Prefix + "recycler"
	// AnnRecycledVolume, on a scratch claim or a wiping pod, names its PV.
	AnnRecycledVolume = Prefix + "volume"
)

// Reasons of the recycler's events, on the PV.
const (
	ReasonRecycling      = "Recycling"
	ReasonRecycleFailed  = "RecycleFailed"
	ReasonRecycleStopped = "RecycleStopped"
	// ReasonRecyclerPod and ReasonVolumeRecycled are what Kubernetes uses for its own recycler.
	ReasonRecyclerPod    = "RecyclerPod"
	ReasonVolumeRecycled = "VolumeRecycled"
)
