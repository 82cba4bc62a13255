package wellknown

// RoleHealthMonitor is the role that reports volumes' health.
const RoleHealthMonitor = "healthmonitor"

// Reasons of its events, on a claim. Both are upstream's.
const (
	// ReasonVolumeAbnormal (Warning on a claim): The driver reports a problem with the volume.
	ReasonVolumeAbnormal = "VolumeConditionAbnormal"
	// ReasonVolumeNormal (Normal on a claim): The volume is healthy again.
	ReasonVolumeNormal = "VolumeConditionNormal"
)

// AnnHealth (on an event): The problems behind a ReasonVolumeAbnormal as Status/Reason, the worst first, with spaces between them.
const AnnHealth = Prefix + "health"
