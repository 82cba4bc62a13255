package wellknown

// AnnGivenUp (on an event): What a ReasonVolumeGivenUp or ReasonSnapshotGivenUp may leave in the backend, as JSON: its name, its
// handle, its claim or content, and whether something else may need it. The audit reads it.
const AnnGivenUp = Prefix + "given-up"
