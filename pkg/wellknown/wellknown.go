// Package wellknown holds every name that Outrigger shares with Kubernetes,
// with upstream's sidecars or with users. Each one is a compatibility promise.
package wellknown

// Annotations that Kubernetes and upstream's sidecars define.
const (
	// AnnStorageProvisioner, on a claim, names who should provision it. Kubernetes writes it.
	AnnStorageProvisioner = "volume.kubernetes.io/storage-provisioner"
	// AnnBetaStorageProvisioner is the older spelling of AnnStorageProvisioner.
	AnnBetaStorageProvisioner = "volume.beta.kubernetes.io/storage-provisioner"
	// AnnBetaStorageClass, on a claim or a PV, beats spec.storageClassName.
	AnnBetaStorageClass = "volume.beta.kubernetes.io/storage-class"
	// AnnSelectedNode, on a claim, is the scheduler's choice under late binding.
	AnnSelectedNode = "volume.kubernetes.io/selected-node"
	// AnnAlphaSelectedNode is the older spelling of AnnSelectedNode.
	AnnAlphaSelectedNode = "volume.alpha.kubernetes.io/selected-node"
	// AnnProvisionedBy, on a PV, names who created it and so who deletes it.
	AnnProvisionedBy = "pv.kubernetes.io/provisioned-by"
	// AnnMigratedTo, on an in-tree claim or PV, names the CSI driver that serves it.
	AnnMigratedTo = "pv.kubernetes.io/migrated-to"
	// AnnDeletionSecretName and AnnDeletionSecretNamespace, on a PV, name the Secret for DeleteVolume.
	AnnDeletionSecretName      = "volume.kubernetes.io/provisioner-deletion-secret-name"
	AnnDeletionSecretNamespace = "volume.kubernetes.io/provisioner-deletion-secret-namespace"
	// AnnModifySecretName and AnnModifySecretNamespace, on a PV, name the Secret for the resizer.
	AnnModifySecretName      = "volume.kubernetes.io/controller-modify-secret-name"
	AnnModifySecretNamespace = "volume.kubernetes.io/controller-modify-secret-namespace"
	// AnnNodeID, on a VolumeAttachment, is the driver's ID of the node that it was published to.
	AnnNodeID = "csi.alpha.kubernetes.io/node-id"
	// AnnAllowVolumeModeChange, on a VolumeSnapshotContent, permits a restore in another volume mode.
	AnnAllowVolumeModeChange = "snapshot.storage.kubernetes.io/allow-volume-mode-change"
)

// Upstream's finalizers. See also AttacherFinalizer.
const (
	// FinalizerProvisioner holds a PV until its volume is deleted.
	FinalizerProvisioner = "external-provisioner.volume.kubernetes.io/finalizer"
	// FinalizerCloneSource holds a claim while it is being cloned.
	FinalizerCloneSource = "provisioner.storage.kubernetes.io/cloning-protection"
	// FinalizerSnapshotSource holds a VolumeSnapshot while it is being restored.
	FinalizerSnapshotSource = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
)

// Upstream's labels on a CSIStorageCapacity. An object that has both is adopted or deleted.
const (
	LabelCapacityDriver  = "csi.storage.k8s.io/drivername"
	LabelCapacityManager = "csi.storage.k8s.io/managed-by"
)

// Prefix starts every key that Outrigger defines.
const Prefix = "csi-outrigger.io/"

// Keys of a StorageClass, read from its annotations or else its parameters.
// None reaches the driver.
const (
	ClassZones           = Prefix + "zones"
	ClassZoneKey         = Prefix + "zone-key"
	ClassParamPrefix     = Prefix + "param."
	ClassMutablePrefix   = Prefix + "mutable."
	ClassPVLabels        = Prefix + "pv-labels"
	ClassPVAnnotations   = Prefix + "pv-annotations"
	ClassDeleteAfter     = Prefix + "delete-after"
	ClassProvisioning    = Prefix + "provisioning"
	ClassRecover         = Prefix + "recover"
	ClassTrashLimit      = Prefix + "trash-limit"
	ClassPlaceWithSource = Prefix + "place-with-source"
)

// Annotations and labels that Outrigger writes.
const (
	// AnnDeleteAfter, on a PV, is how long its volume outlives its claim.
	AnnDeleteAfter = ClassDeleteAfter
	// AnnClassDeleteAfter, on a PV without AnnDeleteAfter, is its class's value. It counts once that class is gone.
	AnnClassDeleteAfter = Prefix + "class-delete-after"
	// AnnClaim, on a PV with a delete-after period, is what a restore needs of its claim, as JSON.
	AnnClaim = Prefix + "claim"
	// AnnDeleteAt, on a released PV, is the RFC 3339 time at which that wait ends.
	AnnDeleteAt = Prefix + "delete-at"
	// AnnRetained, on a PV, says why Outrigger gave it the policy Retain instead of deleting its volume.
	AnnRetained = Prefix + "retained"
	// AnnSupersededBy, on a released PV, lists the PVs that need its storage, with commas between them.
	AnnSupersededBy = Prefix + "superseded-by"
	// AnnWaited, on a released PV, says that it is owed no further time in the trash. It is "0" if the PV was never
	// there, and else the AnnDeleteAfter that it had, which may be none.
	AnnWaited = Prefix + "waited"
	// AnnMarkedFor is the UID of the PV and of the claim, with a slash between them, for which AnnDeleteAt,
	// AnnSupersededBy and AnnWaited were written. A PV that is created with such a mark has only its claim's.
	AnnMarkedFor = Prefix + "marked-for"
	// AnnPlace, on a PV, is the path that deleting its volume would erase, unless its attributes tell that.
	AnnPlace = Prefix + "place"
	// AnnOnDelete, beside AnnPlace, is "retain" or "archive" if the driver keeps the data of that path when it deletes the volume.
	AnnOnDelete = Prefix + "on-delete"
	// AnnSharing, on a PV with a delete-after period, says with whom its class showed signs of sharing storage:
	// "none", "namesakes" or "class".
	AnnSharing = Prefix + "sharing"
	// AnnMayShare is stored on PVs, and no longer written. It counts as an AnnSharing of "namesakes".
	AnnMayShare = Prefix + "may-share"
	// AnnDelayed is stored on PVs, and no longer written. "delete-after" and "recovery" count as an AnnWaited.
	AnnDelayed = Prefix + "delayed"
	// AnnLateCallUntil, on a PV, is the RFC 3339 time until which a CreateVolume that got no answer could still land.
	AnnLateCallUntil = Prefix + "late-call-until"
	// AnnAttempt, on a PV, counts the names that its claim's volume had before this one. The first name has none.
	AnnAttempt = Prefix + "attempt"
	// AnnRestoring marks a claim or a PV whose restore is not finished, so that a second run can finish it.
	// On a PV it is the UID of the deleted claim.
	AnnRestoring = Prefix + "restoring"
	// AnnVolumeHandle, on a VolumeAttachment, is the volume that was published.
	AnnVolumeHandle = Prefix + "volume-handle"
	// AnnPublishSecret, on a VolumeAttachment, is the publish Secret as "namespace/name".
	AnnPublishSecret = Prefix + "publish-secret"
	// AnnAttachmentUID, on a VolumeAttachment, is the UID of the object that the other annotations were written on.
	AnnAttachmentUID = Prefix + "attachment-uid"
	// AnnMachine, on a VolumeAttachment, is the system UUID that its node had when the volume was published.
	AnnMachine = Prefix + "machine"
	// AnnPublishInDoubtUntil, on a VolumeAttachment, is the RFC 3339 time until which a publish without an answer may land.
	AnnPublishInDoubtUntil = Prefix + "publish-in-doubt-until"
	// AnnForceDetach, set to "true" on a VolumeAttachment, ends its wait for an unmount. An administrator writes it.
	AnnForceDetach = Prefix + "force-detach"
	// AnnDismiss asks to give something up now: on a journal the records with these IDs, with commas between
	// them, and on a content with this UID the search for its snapshot. The plugin's command dismiss writes it.
	AnnDismiss = Prefix + "dismiss"
	// AnnExpandedFor, on a PV, is the size that was asked for when the driver rounded down to the PV's capacity.
	AnnExpandedFor = Prefix + "expanded-for"
	// AnnCause, on an event about a failure or a wait, says what kind it is, so that no program has to read the message.
	AnnCause = Prefix + "cause"
	// AnnVolume, on a ProvisioningSucceeded event, is the volume's name.
	AnnVolume = Prefix + "volume"
	// AnnTerm, on a Lease, describes the Outrigger that holds or last held it.
	AnnTerm = Prefix + "term"
	// LabelJournal marks a ConfigMap or a Lease as a journal. Its value is "true" for the provisioner's, and "attacher" for the attacher's.
	LabelJournal = Prefix + "journal"
	// AnnJournalFormat and AnnJournalRecords, on a Lease that is a journal, hold what a ConfigMap has as its data.
	AnnJournalFormat  = Prefix + "journal-format"
	AnnJournalRecords = Prefix + "journal-records"
	// AnnJournalSeal, on such a Lease, shows that Outrigger wrote those records.
	AnnJournalSeal = Prefix + "journal-seal"
	// LabelAudit marks a ConfigMap as an audit's report. Its value is "true".
	LabelAudit = Prefix + "audit"
	// AnnDriver and AnnNode, on a journal or such a report, say whose it is.
	AnnDriver = Prefix + "driver"
	AnnNode   = Prefix + "node"
)

// Values of AnnRetained.
const (
	// RetainedByClass: the class has, or had, the policy Retain.
	RetainedByClass = "ClassRetains"
	// RetainedMaybeUsed: another provisioner may have finished the volume, and a user may have filled it.
	RetainedMaybeUsed = "MaybeUsed"
	// RetainedMaybeShared: deleting the volume may delete the data of another.
	RetainedMaybeShared = "MaybeShared"
	// RetainedSuperseded: the PVs in AnnSupersededBy need its storage. It is deleted after them.
	RetainedSuperseded = "Superseded"
	// RetainedByAdministrator: the plugin's commands trash keep, restore or adopt have kept it.
	RetainedByAdministrator = "ByAdministrator"
)

// Values of AnnCause. Later releases can add more.
const (
	// CauseDriverDown: the driver does not answer on its socket.
	CauseDriverDown = "DriverDown"
	// CauseUnmount: a detach waits until its node has unmounted the volume.
	CauseUnmount = "AwaitingUnmount"
	// CauseOther is everything else.
	CauseOther = "Other"
)

// Roles, as --controllers names them.
const (
	RoleProvisioner = "provisioner"
	RoleAttacher    = "attacher"
	RoleResizer     = "resizer"
	RoleSnapshotter = "snapshotter"
	RoleRecycler    = "recycler"
	RoleAuditor     = "auditor"
)

// Reasons of events. The first five are upstream's.
const (
	ReasonProvisioning          = "Provisioning"
	ReasonProvisioningSucceeded = "ProvisioningSucceeded"
	ReasonProvisioningFailed    = "ProvisioningFailed"
	ReasonVolumeDelete          = "VolumeDelete"
	ReasonVolumeFailedDelete    = "VolumeFailedDelete"

	ReasonVolumeDeleted   = "VolumeDeleted"
	ReasonVolumeRecovered = "VolumeRecovered"
	ReasonVolumeRetained  = "VolumeRetained"
	ReasonVolumeGivenUp   = "VolumeGivenUp"
	ReasonVolumeMissing   = "VolumeMissing"
	ReasonClaimCopyFailed = "ClaimCopyFailed"
	ReasonSourceHeld      = "SourceHeld"
	ReasonRivalDetected   = "RivalDetected"
	ReasonCapacityFailed  = "CapacityFailed"
	ReasonAttaching       = "Attaching"
	ReasonAttachFailed    = "AttachFailed"
	ReasonAttachSucceeded = "AttachSucceeded"
	ReasonAttachmentLost  = "AttachmentLost"
	ReasonDetaching       = "Detaching"
	ReasonDetachFailed    = "DetachFailed"
	ReasonDetachSkipped   = "DetachSkipped"
	ReasonDetachSucceeded = "DetachSucceeded"
)

// Annotations that Kubernetes and upstream's resizer define.
const (
	// AnnStorageResizer, on a claim with an in-tree PV, names the CSI driver that expands it.
	AnnStorageResizer = "volume.kubernetes.io/storage-resizer"
	// AnnPreResizeCapacity, on a PV, is the size of its file system until a node has grown that.
	AnnPreResizeCapacity = "volume.alpha.kubernetes.io/pre-resize-capacity"
	// AnnNodeExpansionNotRequired, on a claim, tells the kubelet that the controller did all the work.
	AnnNodeExpansionNotRequired = "volume.kubernetes.io/node-expansion-not-required"
)

// Reasons of the resizer's events. All are upstream's.
const (
	ReasonResizing                 = "Resizing"
	ReasonFileSystemResizeRequired = "FileSystemResizeRequired"
	ReasonVolumeResizeSuccessful   = "VolumeResizeSuccessful"
	ReasonVolumeResizeFailed       = "VolumeResizeFailed"
	ReasonVolumeModify             = "VolumeModify"
	ReasonVolumeModifySuccessful   = "VolumeModifySuccessful"
	ReasonVolumeModifyFailed       = "VolumeModifyFailed"
	ReasonVolumeModifyCanceled     = "VolumeModifyCanceled"
)

// Names on a VolumeSnapshotContent that upstream's snapshotter and snapshot-controller define.
const (
	// AnnSnapshotBeingCreated says that a CreateSnapshot may be under way.
	AnnSnapshotBeingCreated = "snapshot.storage.kubernetes.io/volumesnapshot-being-created"
	// AnnSnapshotBeingDeleted says that its VolumeSnapshot has been deleted.
	AnnSnapshotBeingDeleted = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
	// AnnSnapshotSecretName and AnnSnapshotSecretNamespace name the Secret for creating and deleting.
	AnnSnapshotSecretName      = "snapshot.storage.kubernetes.io/deletion-secret-name"
	AnnSnapshotSecretNamespace = "snapshot.storage.kubernetes.io/deletion-secret-namespace"
	// AnnSnapshotGroupHandle marks a member of a group.
	AnnSnapshotGroupHandle = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle"
	// LabelSnapshotNode names the node that serves it under --node-deployment.
	LabelSnapshotNode = "snapshot.storage.kubernetes.io/managed-by"
	// FinalizerSnapshotContent holds it until its snapshot is deleted.
	FinalizerSnapshotContent = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"
)

// The same on a VolumeGroupSnapshotContent.
const (
	AnnGroupBeingCreated    = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-created"
	AnnGroupBeingDeleted    = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted"
	AnnGroupSecretName      = "groupsnapshot.storage.kubernetes.io/deletion-secret-name"
	AnnGroupSecretNamespace = "groupsnapshot.storage.kubernetes.io/deletion-secret-namespace"
	FinalizerGroupContent   = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection"
)

// What Outrigger writes on either kind of content.
const (
	// LabelInDoubt says that the backend may hold a snapshot which the status does not name, or may
	// yet make one for a call that got no answer. Its value is the content's UID.
	LabelInDoubt = Prefix + "in-doubt"
	// AnnSnapshotRequest is the request that is repeated until the snapshot is ready.
	AnnSnapshotRequest = Prefix + "request"
	// AnnImportChecked, with the content's UID, says that AnnSnapshotBeingDeleted is no copy, if an import has it or gets it.
	// With "/copy" after the UID, a copy was taken off, and the manifest may bring that back.
	AnnImportChecked = Prefix + "import-checked"
	// AnnSnapshotExpired, with the content's UID, says that another content deletes its snapshot, so its request is not repeated.
	AnnSnapshotExpired = Prefix + "expired"
	// AnnSnapshotMemberOf, on an import, is the content's UID, a slash, and the handle of a group that this cluster does not have.
	AnnSnapshotMemberOf = Prefix + "member-of"
)

// Reasons of the snapshotter's events. Those of a group start with "Group". The first three are upstream's.
const (
	ReasonSnapshotCreationFailed = "SnapshotCreationFailed"
	ReasonSnapshotCheckFailed    = "SnapshotContentCheckandUpdateFailed"
	ReasonSnapshotDeleteError    = "SnapshotDeleteError"

	ReasonSnapshotCreating = "SnapshotCreating"
	ReasonSnapshotDeleting = "SnapshotDeleting"
	ReasonSnapshotKept     = "SnapshotKept"
	ReasonSnapshotGivenUp  = "SnapshotGivenUp"
	// ReasonSnapshotGone is on a content whose snapshot was deleted with another content.
	ReasonSnapshotGone = "SnapshotGone"
)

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
