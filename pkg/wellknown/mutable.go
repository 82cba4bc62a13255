package wellknown

// AnnApplied (on a PV): The values of its class's mutable keys that the driver is known to have, as JSON.
const AnnApplied = Prefix + "applied"

// Reasons of the events about a class's mutable keys, on the claim.
const (
	// ReasonParametersApplying (Normal on a claim): Sending the values of the class's mutable keys waits, and the message says for what.
	ReasonParametersApplying = "ParametersApplying"
	// ReasonParametersApplied (Normal on a claim): The driver has taken the values of the class's mutable keys.
	ReasonParametersApplied = "ParametersApplied"
	// ReasonParametersFailed (Warning on a claim): A mutable key of the class could not be applied. The message names the key.
	ReasonParametersFailed = "ParametersFailed"
	// ReasonParametersLeft (Normal on a claim): The volume keeps the last value of a mutable key that no longer has one, since CSI
	// cannot unset it.
	ReasonParametersLeft = "ParametersLeft"
)
