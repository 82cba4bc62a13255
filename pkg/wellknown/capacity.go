package wellknown

// Upstream's labels on a CSIStorageCapacity. An object that has both is adopted or deleted.
const (
	LabelCapacityDriver  = "csi.storage.k8s.io/drivername"
	LabelCapacityManager = "csi.storage.k8s.io/managed-by"
)

// ReasonCapacityFailed is the reason of a Warning on a class whose capacity cannot be published.
const ReasonCapacityFailed = "CapacityFailed"
