package wellknown

// RoleHealthMonitor is the role that reports volumes' health.
const RoleHealthMonitor = "healthmonitor"

// Reasons of its events, on a claim. Both are upstream's.
const (
	ReasonVolumeAbnormal = "VolumeConditionAbnormal"
	ReasonVolumeNormal   = "VolumeConditionNormal"
)

// AnnHealth, on such a Warning, names the problems as Status/Reason, the worst first, with spaces between them.
const AnnHealth = Prefix + "health"
