package roles

// The roles have these queues. `make generate` copies the list to docs/metrics.md, and fails if it is not complete.
//
//   - claims: Claims to provision.
//   - volumes: PVs to delete.
//   - outrigger-settle: Saved requests whose claims no longer wait for them, and whose volumes may exist.
//   - outrigger-sources: Sources of clones and restores, whose finalizer may go.
//   - outrigger-claim-copies: PVs whose copy of their claim is out of date.
//   - csistoragecapacity: Capacity objects to refresh.
//   - csi-attacher-va: VolumeAttachments to attach.
//   - outrigger-detach: VolumeAttachments to detach.
//   - outrigger-adopt: VolumeAttachments from upstream or an earlier release, which lack Outrigger's annotations.
//   - csi-attacher-pv: PVs whose attacher finalizer may go.
//   - outrigger-vanished: Volumes to detach whose attachments have vanished.
//   - `<driver>-pvc`: Volumes to expand.
//   - outrigger-modify: Volumes to change to another VolumeAttributesClass.
//   - outrigger-mutable: Volumes that are to get new values of their class's mutable keys.
//   - csi-snapshotter-content: Snapshot contents.
//   - csi-snapshotter-groupsnapshotcontent: Contents of groups of snapshots.
//   - outrigger-recycle: PVs to wipe.
//   - health: Volumes whose health is to be shown.
