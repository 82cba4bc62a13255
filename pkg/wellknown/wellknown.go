// Package wellknown holds every name that Outrigger shares with Kubernetes,
// with upstream's sidecars or with users. Each one is a compatibility promise.
//
// The comments of its constants are the manual's reference: `make generate` copies them there.
// Each has the form "Name (on a PV): Text.", and an event's "Name (Warning on a PV): Text."
package wellknown

// Annotations that Kubernetes and upstream's sidecars define.
const (
	// AnnStorageProvisioner (on a claim): Who should provision it. Kubernetes writes it, and Outrigger serves only claims that name its
	// driver.
	AnnStorageProvisioner = "volume.kubernetes.io/storage-provisioner"
	// AnnBetaStorageProvisioner (on a claim): The older spelling of AnnStorageProvisioner.
	AnnBetaStorageProvisioner = "volume.beta.kubernetes.io/storage-provisioner"
	// AnnBetaStorageClass (on a claim or a PV): Its class. It beats `spec.storageClassName`.
	AnnBetaStorageClass = "volume.beta.kubernetes.io/storage-class"
	// AnnSelectedNode (on a claim): The node that the scheduler chose under WaitForFirstConsumer. Outrigger removes it to ask for
	// another.
	AnnSelectedNode = "volume.kubernetes.io/selected-node"
	// AnnAlphaSelectedNode (on a claim): The older spelling of AnnSelectedNode.
	AnnAlphaSelectedNode = "volume.alpha.kubernetes.io/selected-node"
	// AnnProvisionedBy (on a PV): Who created it, and so who deletes it.
	AnnProvisionedBy = "pv.kubernetes.io/provisioned-by"
	// AnnMigratedTo (on a claim or a PV): The CSI driver that serves this in-tree volume.
	AnnMigratedTo = "pv.kubernetes.io/migrated-to"
	// AnnDeletionSecretName (on a PV): The Secret for DeleteVolume, so that the class is not needed.
	AnnDeletionSecretName = "volume.kubernetes.io/provisioner-deletion-secret-name"
	// AnnDeletionSecretNamespace (on a PV): The namespace of the Secret for DeleteVolume.
	AnnDeletionSecretNamespace = "volume.kubernetes.io/provisioner-deletion-secret-namespace"
	// AnnModifySecretName (on a PV): The Secret for changing the volume.
	AnnModifySecretName = "volume.kubernetes.io/controller-modify-secret-name"
	// AnnModifySecretNamespace (on a PV): The namespace of the Secret for changing the volume.
	AnnModifySecretNamespace = "volume.kubernetes.io/controller-modify-secret-namespace"
	// AnnNodeID (on a VolumeAttachment): The driver's ID of the node that the volume was attached to.
	AnnNodeID = "csi.alpha.kubernetes.io/node-id"
	// AnnAllowVolumeModeChange (on a snapshot content): Set it to "true" to allow a restore in another volume mode.
	AnnAllowVolumeModeChange = "snapshot.storage.kubernetes.io/allow-volume-mode-change"
)

// Upstream's finalizers. See also AttacherFinalizer.
const (
	// FinalizerProvisioner (on a PV): Holds it until its volume is deleted.
	FinalizerProvisioner = "external-provisioner.volume.kubernetes.io/finalizer"
	// FinalizerCloneSource (on a claim): Holds it until the outcome of every clone of it is known.
	FinalizerCloneSource = "provisioner.storage.kubernetes.io/cloning-protection"
	// FinalizerSnapshotSource (on a VolumeSnapshot): Holds it until the outcome of every restore from it is known.
	FinalizerSnapshotSource = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
)

// Upstream's labels on a CSIStorageCapacity. An object that has both is adopted or deleted.
const (
	// LabelCapacityDriver (on a CSIStorageCapacity): The driver that it describes.
	LabelCapacityDriver = "csi.storage.k8s.io/drivername"
	// LabelCapacityManager (on a CSIStorageCapacity): Which sidecar keeps it current.
	LabelCapacityManager = "csi.storage.k8s.io/managed-by"
)

// Prefix starts every key that Outrigger defines.
const Prefix = "csi-outrigger.io/"

// Keys of a class, read from its annotations or else its parameters.
// None reaches the driver.
const (
	// ClassZones (on a StorageClass): A comma list of the zones for new volumes. Only those count that have a node of the driver and are
	// in `allowedTopologies`, if the class has that. Under immediate binding a StatefulSet's claims go round them, and one pod's claims
	// land together. Under WaitForFirstConsumer, a claim whose node is outside them goes back to the scheduler with a Warning.
	ClassZones = Prefix + "zones"
	// ClassZoneKey (on a StorageClass): The topology key that the zones are values of. The default is the driver's one key that ends in
	// "zone".
	ClassZoneKey = Prefix + "zone-key"
	// ClassParamPrefix (on a StorageClass): A template. The driver gets the result as its parameter `<name>`, in place of a plain one of
	// that name. It cannot set a `csi.storage.k8s.io/` key.
	ClassParamPrefix = Prefix + "param."
	// ClassMutablePrefix (on a StorageClass): A template for the driver's mutable parameter `<name>`. It is sent again whenever its
	// value changes, for existing volumes too.
	ClassMutablePrefix = Prefix + "mutable."
	// ClassPVLabels (on a StorageClass): A comma list of the claim's labels to copy to its new PV. A final `*` matches a prefix. Keys
	// under `kubernetes.io`, `k8s.io` and `csi-outrigger.io` are never copied.
	ClassPVLabels = Prefix + "pv-labels"
	// ClassPVAnnotations (on a StorageClass): The same as ClassPVLabels, for annotations. Both together may take 250 KiB.
	ClassPVAnnotations = Prefix + "pv-annotations"
	// ClassDeleteAfter (on a StorageClass or a VolumeSnapshotClass): How long a deleted volume or snapshot stays in the trash, such as
	// `90m`, `72h` or `7d`. It covers existing ones too. With `0` or without the key, there is no trash.
	ClassDeleteAfter = Prefix + "delete-after"
	// ClassProvisioning (on a StorageClass): With "false", Outrigger leaves the class's new claims alone, silently. Attaching and
	// deleting go on.
	ClassProvisioning = Prefix + "provisioning"
	// ClassRecover (on a StorageClass): Whether two volumes of the class can have the same storage. With `auto`, the default, Outrigger
	// goes by the parameters. With `retain` they can: a volume that a failed call left is always kept, and so is one in the trash while
	// the class has another PV. With `delete` they never do, and only equal handles count. A wrong `delete` can erase a running
	// workload's data.
	ClassRecover = Prefix + "recover"
	// ClassTrashLimit (on a StorageClass): A size, such as `500Gi`. A namespace with more than that in the trash gets no new volume of
	// the class. All its trash of this driver counts, and so do volumes that were retained at their deadline for shared storage. Nothing
	// is deleted early.
	ClassTrashLimit = Prefix + "trash-limit"
	// ClassPlaceWithSource (on a StorageClass): With "true", a clone or a restore is made where its source is. It is off by default.
	ClassPlaceWithSource = Prefix + "place-with-source"
)

// Annotations and labels that Outrigger writes.
const (
	// AnnDeleteAfter (on a PV or a snapshot content): How long it stays in the trash, whatever its class says. `0` means no trash. A new
	// PV gets it from its class, and you can edit it.
	AnnDeleteAfter = ClassDeleteAfter
	// AnnClassDeleteAfter (on a PV): Its class's value, if the PV has no AnnDeleteAfter of its own. It counts once that class is gone.
	AnnClassDeleteAfter = Prefix + "class-delete-after"
	// AnnClaim (on a PV): A copy of its claim's labels, annotations, owners, request and data source for a restore, as JSON. Past 16 KiB
	// the longest annotations are left out. An edit is missed if the claim is deleted before Outrigger has seen it.
	AnnClaim = Prefix + "claim"
	// AnnDeleteAt (on a PV or a snapshot content): When its time in the trash ends, in RFC 3339. Until then its policy is Retain. No
	// edit of the class changes it, and a PV that you bind again by hand loses it.
	AnnDeleteAt = Prefix + "delete-at"
	// AnnRetained (on a PV): Why Outrigger gave it the policy Retain instead of deleting its volume.
	AnnRetained = Prefix + "retained"
	// AnnSupersededBy (on a PV): The PVs that need its storage, with commas between them. Its volume is deleted after theirs.
	AnnSupersededBy = Prefix + "superseded-by"
	// AnnWaited (on a PV or a snapshot content): It is owed no further time in the trash. The value is "0" if it was never there, and
	// else the AnnDeleteAfter that it had, which may be none.
	AnnWaited = Prefix + "waited"
	// AnnMarkedFor (on a PV or a snapshot content): The UIDs of the PV and of the claim, with a slash between them, for which
	// AnnDeleteAt, AnnSupersededBy and AnnWaited were written. On a backup's copy, or for another claim, those three count for nothing.
	// A PV that is created with one of them has only its claim's UID here.
	AnnMarkedFor = Prefix + "marked-for"
	// AnnPlace (on a PV): The path that deleting its volume would erase, unless its attributes tell that.
	AnnPlace = Prefix + "place"
	// AnnOnDelete (on a PV): "retain" or "archive" if the driver keeps the data at AnnPlace when it deletes the volume.
	AnnOnDelete = Prefix + "on-delete"
	// AnnSharing (on a PV): Which volumes may share its storage, to judge by its class: `none`, `namesakes` for those whose claims have
	// the same name, or `class` for all of the class. It counts when the volume leaves the trash.
	AnnSharing = Prefix + "sharing"
	// AnnMayShare (on a PV): No longer written. It counts as AnnSharing with `namesakes`.
	AnnMayShare = Prefix + "may-share"
	// AnnDelayed (on a PV): No longer written. "delete-after" and "recovery" count as AnnWaited.
	AnnDelayed = Prefix + "delayed"
	// AnnLateCallUntil (on a PV): Until when a CreateVolume that got no answer could still take effect, in RFC 3339. The volume is not
	// deleted before that.
	AnnLateCallUntil = Prefix + "late-call-until"
	// AnnAttempt (on a PV): How many names its claim's volume had before this one. It is absent for the first name.
	AnnAttempt = Prefix + "attempt"
	// AnnRestoring (on a claim or a PV): Its restore is not finished, and a second run finishes it. On a PV it is the UID of the deleted
	// claim.
	AnnRestoring = Prefix + "restoring"
	// AnnVolumeHandle (on a VolumeAttachment or a snapshot content): The volume that was attached, so that a detach needs no PV. On a
	// content in the trash, the snapshot's source.
	AnnVolumeHandle = Prefix + "volume-handle"
	// AnnPublishSecret (on a VolumeAttachment): The Secret for attaching and detaching, as "namespace/name".
	AnnPublishSecret = Prefix + "publish-secret"
	// AnnAttachmentUID (on a VolumeAttachment): The UID of the object that the other annotations were written on. It tells a backup's
	// copy from the original.
	AnnAttachmentUID = Prefix + "attachment-uid"
	// AnnMachine (on a VolumeAttachment): The system UUID that its node had when the volume was attached, if it reports one.
	AnnMachine = Prefix + "machine"
	// AnnPublishInDoubtUntil (on a VolumeAttachment): Until when an attach that got no answer, or a repair, could still take effect, in
	// RFC 3339.
	AnnPublishInDoubtUntil = Prefix + "publish-in-doubt-until"
	// AnnForceDetach (on a VolumeAttachment): Set it to "true" to end the wait for an unmount. Detaching a mounted volume can corrupt
	// its data.
	AnnForceDetach = Prefix + "force-detach"
	// AnnDismiss (on a journal or a snapshot content): What `kubectl outrigger dismiss` asks to give up now: the IDs of a journal's
	// records, with commas between them, or the content's UID for the search for its snapshot.
	AnnDismiss = Prefix + "dismiss"
	// AnnExpandedFor (on a PV): The size that was asked for when the driver rounded down to the PV's capacity. It is not asked for
	// again.
	AnnExpandedFor = Prefix + "expanded-for"
	// AnnCause (on an event): The kind of a failure or a wait, so that no program has to read the message.
	AnnCause = Prefix + "cause"
	// AnnVolume (on an event): The volume's name, for ReasonProvisioningSucceeded.
	AnnVolume = Prefix + "volume"
	// AnnTerm (on a Lease): Describes the Outrigger that holds it, or last held it.
	AnnTerm = Prefix + "term"
	// LabelJournal (on a ConfigMap or a Lease): Marks a journal. It is "true" for the provisioner's, and "attacher" for the attacher's.
	LabelJournal = Prefix + "journal"
	// AnnJournalFormat (on a Lease): The format of the journal that it holds in place of a ConfigMap.
	AnnJournalFormat = Prefix + "journal-format"
	// AnnJournalRecords (on a Lease): The records of the journal that it holds in place of a ConfigMap.
	AnnJournalRecords = Prefix + "journal-records"
	// AnnJournalSeal (on a Lease): Shows that Outrigger wrote AnnJournalRecords.
	AnnJournalSeal = Prefix + "journal-seal"
	// LabelAudit (on a ConfigMap): Marks an audit's report. It is "true".
	LabelAudit = Prefix + "audit"
	// AnnDriver (on a journal or an audit's report): The driver that it belongs to.
	AnnDriver = Prefix + "driver"
	// AnnNode (on a journal or an audit's report): The node that it belongs to, under `--node-deployment`.
	AnnNode = Prefix + "node"
)

// Values of AnnRetained.
const (
	// RetainedByClass: The volume's class has, or had, the policy Retain.
	RetainedByClass = "ClassRetains"
	// RetainedMaybeUsed: Another provisioner may have finished the volume, so it may hold data.
	RetainedMaybeUsed = "MaybeUsed"
	// RetainedMaybeShared: Its storage may be another volume's too, and Outrigger cannot tell whose. Setting its policy to Delete can
	// destroy the data of another claim.
	RetainedMaybeShared = "MaybeShared"
	// RetainedSuperseded: Deleting it would erase the data of the PVs in AnnSupersededBy, so do not set its policy to Delete. It is
	// deleted after the last of them. If one of those PVs is removed without its volume, it stays until you act.
	RetainedSuperseded = "Superseded"
	// RetainedByAdministrator: `trash keep`, `restore --replace` or `adopt` has kept it.
	RetainedByAdministrator = "ByAdministrator"
)

// Values of AnnCause.
const (
	// CauseDriverDown: The driver does not answer on its socket.
	CauseDriverDown = "DriverDown"
	// CauseUnmount: A detach waits until its node has unmounted the volume.
	CauseUnmount = "AwaitingUnmount"
	// CauseOther: Anything else. Later releases can add more values.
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
	// ReasonProvisioning (Normal on a claim): The call has taken 2 s, or something is awaited: a snapshot, a node's driver, a populator.
	ReasonProvisioning = "Provisioning"
	// ReasonProvisioningSucceeded (Normal on a claim): The PV exists.
	ReasonProvisioningSucceeded = "ProvisioningSucceeded"
	// ReasonProvisioningFailed (Warning on a claim): The driver's error, or a mistake in the class or the claim. The answer Aborted
	// counts once it has lasted 30 s.
	ReasonProvisioningFailed = "ProvisioningFailed"
	// ReasonVolumeDelete (Normal on a PV): The deletion waits: for a detach, another PV of the same storage, a clone, a snapshot, an
	// expansion, or the end of its time in the trash.
	ReasonVolumeDelete = "VolumeDelete"
	// ReasonVolumeFailedDelete (Warning on a PV): DeleteVolume failed.
	ReasonVolumeFailedDelete = "VolumeFailedDelete"

	// ReasonVolumeDeleted (Normal on a PV): The deletion worked after failing.
	ReasonVolumeDeleted = "VolumeDeleted"
	// ReasonVolumeRecovered (Normal on a claim): A volume that the claim no longer needs got a PV, so that it does not leak.
	ReasonVolumeRecovered = "VolumeRecovered"
	// ReasonVolumeRetained (Warning on a PV and its claim): Nothing proves the volume safe to delete, or another PV needs its storage,
	// so its policy is Retain.
	ReasonVolumeRetained = "VolumeRetained"
	// ReasonVolumeGivenUp (Warning on a claim, a PV or the journal): The backend may hold a volume without a PV, and the event names it.
	// It also tells of a deleted PV whose volume was kept, because another may need its storage.
	ReasonVolumeGivenUp = "VolumeGivenUp"
	// ReasonVolumeMissing (Warning on a PV and its claim): The audit has proof that the volume is gone from the backend. The message
	// gives the proof.
	ReasonVolumeMissing = "VolumeMissing"
	// ReasonClaimCopyFailed (Warning on a PV): Its claim's labels and annotations cannot be saved for a restore. The volume is protected
	// all the same.
	ReasonClaimCopyFailed = "ClaimCopyFailed"
	// ReasonSourceHeld (Normal on a claim or a VolumeSnapshot): Its deletion waits for a clone of it, or a restore from it, that may
	// exist.
	ReasonSourceHeld = "SourceHeld"
	// ReasonRivalDetected (Warning on a PV): Another process provisioned or deleted this volume while Outrigger led. Each leader says it
	// once. Run `kubectl outrigger doctor`.
	ReasonRivalDetected = "RivalDetected"
	// ReasonCapacityFailed (Warning on a StorageClass): Its free capacity cannot be found out or published.
	ReasonCapacityFailed = "CapacityFailed"
	// ReasonAttaching (Normal on a claim, a PV and an attachment): The attach waits: the driver is still at work, or an earlier call
	// could still take effect.
	ReasonAttaching = "Attaching"
	// ReasonAttachFailed (Warning on a claim, a PV and an attachment): The attach failed. The message names the node, and any other node
	// that has the volume.
	ReasonAttachFailed = "AttachFailed"
	// ReasonAttachSucceeded (Normal on a claim, a PV and an attachment): The attach worked after failing. Kubernetes reports an ordinary
	// attach on the pod.
	ReasonAttachSucceeded = "AttachSucceeded"
	// ReasonAttachmentLost (Warning on a claim, a PV and an attachment): The backend dropped the attachment, and it is being made again.
	ReasonAttachmentLost = "AttachmentLost"
	// ReasonDetaching (Normal on a claim, a PV and an attachment): The detach waits: the driver is still at work, the volume is still
	// mounted, or an earlier call could still take effect.
	ReasonDetaching = "Detaching"
	// ReasonDetachFailed (Warning on a claim, a PV and an attachment): The detach failed. The message names the node.
	ReasonDetachFailed = "DetachFailed"
	// ReasonDetachSkipped (Warning on a claim, a PV and an attachment): A deleted attachment was a copy from a backup, so nothing was
	// detached.
	ReasonDetachSkipped = "DetachSkipped"
	// ReasonDetachSucceeded (Normal on a claim, a PV and an attachment): The detach worked after failing.
	ReasonDetachSucceeded = "DetachSucceeded"
)

// Annotations that Kubernetes and upstream's resizer define.
const (
	// AnnStorageResizer (on a claim): The CSI driver that expands its in-tree volume.
	AnnStorageResizer = "volume.kubernetes.io/storage-resizer"
	// AnnPreResizeCapacity (on a PV): The size of its file system, until a node has grown that.
	AnnPreResizeCapacity = "volume.alpha.kubernetes.io/pre-resize-capacity"
	// AnnNodeExpansionNotRequired (on a claim): Tells the kubelet that an expansion left nothing for the node to do.
	AnnNodeExpansionNotRequired = "volume.kubernetes.io/node-expansion-not-required"
)

// Reasons of the resizer's events. All are upstream's.
const (
	// ReasonResizing (Normal or Warning on a claim): The expansion waits, and the message says for what. As a Warning: the driver gave
	// no size, or rounded it down.
	ReasonResizing = "Resizing"
	// ReasonFileSystemResizeRequired (Normal on a claim): The volume has grown, and the kubelet must now grow its file system.
	ReasonFileSystemResizeRequired = "FileSystemResizeRequired"
	// ReasonVolumeResizeSuccessful (Normal on a claim): The expansion is done.
	ReasonVolumeResizeSuccessful = "VolumeResizeSuccessful"
	// ReasonVolumeResizeFailed (Warning on a claim): The expansion failed. The message has the cause, what to do, and the time of the
	// next try.
	ReasonVolumeResizeFailed = "VolumeResizeFailed"
	// ReasonVolumeModify (Normal on a claim): The change to another VolumeAttributesClass waits, and the message says for what.
	ReasonVolumeModify = "VolumeModify"
	// ReasonVolumeModifySuccessful (Normal on a claim): The volume has its new VolumeAttributesClass.
	ReasonVolumeModifySuccessful = "VolumeModifySuccessful"
	// ReasonVolumeModifyFailed (Warning on a claim): The change to another VolumeAttributesClass failed.
	ReasonVolumeModifyFailed = "VolumeModifyFailed"
	// ReasonVolumeModifyCanceled (Normal on a claim): The claim no longer names the VolumeAttributesClass that was missing or refused.
	ReasonVolumeModifyCanceled = "VolumeModifyCanceled"
)

// Names on a VolumeSnapshotContent that upstream's snapshotter and snapshot-controller define.
const (
	// AnnSnapshotBeingCreated (on a snapshot content): A CreateSnapshot may be under way.
	AnnSnapshotBeingCreated = "snapshot.storage.kubernetes.io/volumesnapshot-being-created"
	// AnnSnapshotBeingDeleted (on a snapshot content): Its VolumeSnapshot has been deleted.
	AnnSnapshotBeingDeleted = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
	// AnnSnapshotSecretName (on a snapshot content): The Secret for creating and deleting the snapshot.
	AnnSnapshotSecretName = "snapshot.storage.kubernetes.io/deletion-secret-name"
	// AnnSnapshotSecretNamespace (on a snapshot content): The namespace of the snapshot's Secret.
	AnnSnapshotSecretNamespace = "snapshot.storage.kubernetes.io/deletion-secret-namespace"
	// AnnSnapshotGroupHandle (on a snapshot content): The group that the snapshot is a member of.
	AnnSnapshotGroupHandle = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle"
	// LabelSnapshotNode (on a snapshot content): The node that serves it under `--node-deployment`.
	LabelSnapshotNode = "snapshot.storage.kubernetes.io/managed-by"
	// FinalizerSnapshotContent (on a snapshot content): Holds it until its snapshot is deleted.
	FinalizerSnapshotContent = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"
)

// The same on a VolumeGroupSnapshotContent.
const (
	// AnnGroupBeingCreated (on a group's content): A CreateVolumeGroupSnapshot may be under way.
	AnnGroupBeingCreated = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-created"
	// AnnGroupBeingDeleted (on a group's content): Its VolumeGroupSnapshot has been deleted.
	AnnGroupBeingDeleted = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted"
	// AnnGroupSecretName (on a group's content): The Secret for creating and deleting the group.
	AnnGroupSecretName = "groupsnapshot.storage.kubernetes.io/deletion-secret-name"
	// AnnGroupSecretNamespace (on a group's content): The namespace of the group's Secret.
	AnnGroupSecretNamespace = "groupsnapshot.storage.kubernetes.io/deletion-secret-namespace"
	// FinalizerGroupContent (on a group's content): Holds it until its snapshots are deleted.
	FinalizerGroupContent = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection"
)

// What Outrigger writes on either kind of content.
const (
	// LabelInDoubt (on a snapshot's or a group's content): The backend may hold a snapshot that the status does not name, or may yet
	// make one for a call that got no answer. Its value is the content's UID.
	LabelInDoubt = Prefix + "in-doubt"
	// AnnSnapshotRequest (on a snapshot's or a group's content): The request that is repeated until the snapshot is ready.
	AnnSnapshotRequest = Prefix + "request"
	// AnnImportChecked (on an imported content): With the content's UID, it says that AnnSnapshotBeingDeleted, now or later, did not
	// come with a backup. With "/copy" after the UID, one that did was taken off, and the manifest may bring it back.
	AnnImportChecked = Prefix + "import-checked"
	// AnnSnapshotExpired (on a snapshot's or a group's content): With the content's UID, it says that another content deletes the
	// snapshot, so its request is not repeated.
	AnnSnapshotExpired = Prefix + "expired"
	// AnnSnapshotMemberOf (on an imported content): The content's UID, a slash, and the handle of a group that this cluster does not
	// have.
	AnnSnapshotMemberOf = Prefix + "member-of"
)

// Reasons of the snapshotter's events. Those of a group start with "Group". The first three are upstream's.
const (
	// ReasonSnapshotCreationFailed (Warning on a snapshot content): The first call to take the snapshot failed.
	ReasonSnapshotCreationFailed = "SnapshotCreationFailed"
	// ReasonSnapshotCheckFailed (Warning on a snapshot content): Asking whether the snapshot is ready failed.
	ReasonSnapshotCheckFailed = "SnapshotContentCheckandUpdateFailed"
	// ReasonSnapshotDeleteError (Warning on a snapshot content): The deletion failed, or the repeated request that must first find the
	// snapshot.
	ReasonSnapshotDeleteError = "SnapshotDeleteError"

	// ReasonSnapshotCreating (Normal on a snapshot content): Taking the snapshot waits, and the message says for what.
	ReasonSnapshotCreating = "SnapshotCreating"
	// ReasonSnapshotDeleting (Normal on a snapshot content): Deleting the snapshot waits, and the message says for what.
	ReasonSnapshotDeleting = "SnapshotDeleting"
	// ReasonSnapshotKept (Normal on a snapshot content): The snapshot is left to another content, or to its group.
	ReasonSnapshotKept = "SnapshotKept"
	// ReasonSnapshotGivenUp (Warning on a snapshot content): The backend may hold a snapshot that no content names.
	ReasonSnapshotGivenUp = "SnapshotGivenUp"
	// ReasonSnapshotGone (Warning on a snapshot content): Its snapshot was deleted with another content.
	ReasonSnapshotGone = "SnapshotGone"
)

// Names that the recycler writes.
const (
	// AnnWiping (on a PV): The UID of the scratch claim through which the recycler wipes it.
	AnnWiping = Prefix + "wiping"
	// AnnWiped (on a PV): The UID of the scratch claim through which it was wiped. It counts only while the PV's claimRef has that UID.
	AnnWiped = Prefix + "wiped"
	// LabelRecycler (on a scratch claim or a wiping pod): Marks it as the recycler's. Its value is the driver's name.
	LabelRecycler = Prefix + "recycler"
	// AnnRecycledVolume (on a scratch claim or a wiping pod): The PV that is being wiped.
	AnnRecycledVolume = Prefix + "volume"
)

// Reasons of the recycler's events, on the PV.
const (
	// ReasonRecycling (Normal on a PV): The wipe is under way, or waits.
	ReasonRecycling = "Recycling"
	// ReasonRecycleFailed (Warning on a PV): The wipe failed, or this PV cannot be wiped.
	ReasonRecycleFailed = "RecycleFailed"
	// ReasonRecycleStopped (Warning on a PV): A wipe was stopped, because the PV was changed or deleted. Some or all of the data may be
	// gone.
	ReasonRecycleStopped = "RecycleStopped"
	// ReasonRecyclerPod (Normal or Warning on a PV): Repeats an event of the wiping pod, as Kubernetes' own recycler does.
	ReasonRecyclerPod = "RecyclerPod"
	// ReasonVolumeRecycled (Normal on a PV): The volume was wiped, and is Available again. Kubernetes' own recycler says the same.
	ReasonVolumeRecycled = "VolumeRecycled"
)
