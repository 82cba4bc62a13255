package wellknown

// AnnApplied, on a PV, has the values of its class's mutable keys that the driver is known to have, as JSON.
const AnnApplied = Prefix + "applied"

// Reasons of the events about a class's mutable keys, on the claim.
const (
	ReasonParametersApplying = "ParametersApplying"
	ReasonParametersApplied  = "ParametersApplied"
	ReasonParametersFailed   = "ParametersFailed"
	// ReasonParametersLeft says that the volume keeps the value of a key that its class no longer has.
	ReasonParametersLeft = "ParametersLeft"
)
