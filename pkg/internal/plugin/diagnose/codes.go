package diagnose

// A Finding has one of these codes. `make generate` copies the list to docs/plugin.md, and fails if it is not complete.
//
//   - AttachedElsewhere: The volume allows one node at a time, and is attached to another than the pod's.
//   - AttachFailed: Attaching the volume failed.
//   - AttributesClassMissing: The claim's VolumeAttributesClass does not exist.
//   - BadDeadline: The volume is in the trash, but its deadline is no valid time.
//   - ClaimMissing: The pod's claim does not exist.
//   - ClassMissing: The claim's StorageClass does not exist. A near name is suggested.
//   - DeleteFailed: Deleting the volume failed.
//   - DetachFailed: Detaching the volume failed.
//   - DriverDown: The driver does not answer its sidecar, or the pod of the last leader is crashing.
//   - DriverNotOnNode: The driver is not registered on the node.
//   - Finalizer: A finalizer holds up the deletion. The finding names its owner.
//   - InProgress: The work is under way, and nothing is known to be wrong.
//   - InTrash: The volume is in the trash until its deadline.
//   - JournalUnreadable: The journal is damaged, or from a later release.
//   - MissingInBackend: The audit has found that the volume is gone.
//   - ModifyFailed: Changing the volume to another VolumeAttributesClass failed.
//   - MountFailed: The kubelet cannot mount the volume.
//   - NoAnswer: The sidecar has reported nothing for 30 s. Without leader election, a dead sidecar shows so.
//   - NoClass: The claim names no class, and the cluster has no default one.
//   - NodeLost: The node of a node-local volume is no longer in the cluster.
//   - NodeMissing: The node does not exist.
//   - NodeResizeFailed: The node cannot grow the file system.
//   - NoLeader: Nobody holds the role's Lease. Upstream's sidecars exit with their driver, so with them a dead driver shows so.
//   - NoRecycler: The policy is Recycle, and no recycler runs.
//   - NoSnapshotController: The snapshot has no content, and nothing has said why. Is snapshot-controller running?
//   - PodPending: The pod has not started, and nothing was found wrong with its volumes.
//   - ProvisionerUnknown: No driver is known by the name of the class's provisioner. A near name is suggested.
//   - ProvisioningFailed: Creating the volume failed.
//   - PVDeleted: The PV was deleted while its claim is bound. Do not delete the claim.
//   - RecordOpen: The claim is gone, and Outrigger is finding out whether the driver made a volume for it.
//   - RecycleFailed: Wiping the volume failed.
//   - ResizeFailed: Expanding the volume failed.
//   - Retained: The volume is released, and kept until you act.
//   - Rival: Another process provisions or deletes the driver's volumes beside Outrigger.
//   - SchedulerBypassed: The claim waits for the scheduler, which never sees its pod, because that sets `nodeName`.
//   - SecretMissing: A Secret that the driver needs does not exist.
//   - SnapshotDeleteFailed: Deleting the snapshot failed.
//   - SnapshotFailed: Taking the snapshot failed.
//   - Superseded: Other PVs need the volume's storage, so it is deleted after them.
//   - TrashOverdue: The volume's time in the trash is over, and it is still there.
//   - Unknown: The claim waits for a class that you may not read.
//   - Unschedulable: The scheduler finds no node for the pod.
//   - VolumeMismatch: The PV that the claim names does not fit it.
//   - VolumeMissing: The PV that the claim names does not exist.
//   - VolumeTaken: The PV that the claim names belongs to another claim.
//   - VolumeUnhealthy: The latest event or the claim's status says that the volume is unhealthy.
//   - WaitingForConsumer: The volume is made once a pod uses the claim and has a node.
//   - WaitingForDetach: The volume is deleted once it is detached.
//   - WaitingForNodeResize: The volume has grown, and a node has yet to grow its file system.
//   - WaitingForRestore: The snapshot is kept while claims are restored from it.
//   - WaitingForStaticVolume: Nothing provisions this claim, so it can only bind to an existing PV.
//   - Warning: A Warning of Outrigger's still holds. One whose end nothing shows, such as `VolumeGivenUp`, counts until
//     its event expires or you delete that.
