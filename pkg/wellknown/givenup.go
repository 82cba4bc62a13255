package wellknown

// AnnGivenUp, on a VolumeGivenUp or SnapshotGivenUp Warning, says in JSON what may be left in the backend: its name, its handle, its
// claim or content, and whether something else may need it. The audit reads it.
const AnnGivenUp = Prefix + "given-up"
