package plugin

// These are the commands' help, and `make generate` copies them to docs/plugin.md. An indented paragraph is shown as it is.

const rootHelp = `Explain stuck volumes, restore deleted claims and move a CSI driver to Outrigger.

It takes kubectl's flags, such as --kubeconfig, --context and -n, and logs in as kubectl does.
Unless a command says more, the exit code is 0 when it is done, and 1 on an error.

For completion through kubectl's own, link the plugin under a second name on your PATH:

  ln -s kubectl-outrigger kubectl_complete-outrigger`

const explainHelp = `Say where something is stuck, why, and what to do. It walks from a pod through its claim, class, PV,
attachment and node to the driver's Lease and journal, where Outrigger saves unfinished requests.
For a claim that is gone, it shows what is left. It works with upstream's sidecars too.

The commands that it suggests can be pasted. A step that destroys data says so first, and comes after
one that does not.

It only reads, and of a Secret only the metadata. It needs get on the object that you name. Whatever
else it may not read is listed under "Not read", and nothing is concluded from that. For a retained
PV it lists all PVs, and for a node-local volume all nodes.

The exit code is 0 if all is well, 2 if it is stuck, 3 if it is waiting, and 1 on an error. An object
that works but has a Warning of Outrigger's gives 2, unless that is VolumeRetained.`

const statusHelp = `Show, for each CSI driver: its leaders, counts by state, what is failing, the trash, the volumes that
Outrigger retained, and the open records. A record is a saved request whose volume may exist without
a PV, and the journal holds them. It covers all namespaces unless -n is given.

Retained volumes do not count as failing, and explain says what to do with each. Deleting such a PV
erases nothing, but setting its policy to Delete can destroy the data of another claim.

--rollback judges all namespaces, even with -n. Lines with "-" tell what changes under upstream's
sidecars. Lines with "!" stand in the way, because upstream would:

- erase a PV's data by deleting another with the same storage. Wait, or set that one's policy to Retain.
- erase a volume or a snapshot in the trash that still has the policy Delete.
- leak the volume of an open record, or a snapshot whose call has no known outcome. Wait for Outrigger.
- leave a volume attached whose VolumeAttachment is gone. Wait for the detach.
- attach while a detach that got no answer can still take effect. Wait for --late-call-wait.
- leak a volume in the trash whose PV was deleted. Wait for its deadline.
- make a second volume for a claim whose PV has a later name. Wait until the claim is bound.
- send a class's csi-outrigger.io/ parameter to the driver. Move it to the annotations.

A damaged journal stands in the way too, and so do objects that you may not list. Shared storage is
found by handle and path. Where a PV tells no path, its class counts, as if the driver got claims' names.

It only reads, needs no running Outrigger, and lists what it may not read under "Not read".

The exit code is 0 if nothing is failing, 2 if something is, and 1 on an error.`

const doctorHelp = `List each CSI driver's sidecars, check their election, their permissions and the driver's classes,
and say what to do. It works before a migration and after.

It knows a sidecar by its container's name, image and command, in the pods or else in the workload's
template. It tells a pod's driver by a Lease that the pod holds, or by the driver's name in the pod.
Failing that, it goes by the pod's RBAC, its Helm release and a node plugin with the same image, unless
they disagree. Otherwise the workload is listed as "(the driver of ...)". In a pod with two drivers,
a sidecar belongs to the one whose socket it uses.

It works out permissions from the RBAC objects, so it does not see what another authorizer grants.
Like the sidecar, it takes get and update in place of patch.

It only reads, and lists what it may not read under "Not read".

The exit code is 0 if it finds nothing, 2 if it finds something, and 1 on an error. A "Note:" does not count.`

const restoreHelp = `Recreate a deleted claim and bind it to its old volume, which no other claim can take meanwhile.
The claim gets its old name, labels, annotations, owners and request. With a PV's name, -n gives the
claim another namespace. A PV that was deleted is made again, also while a pod uses it.
If a restore is interrupted, run it again, or undo it with --cancel.

--all takes each claim that has one volume to restore, names those with several, and leaves restored
ones alone. A volume that was adopted for no claim gets the Secrets of the claim that --as names.

A snapshot comes back from the trash, or if it was retained, without its labels and annotations. With
volumesnapshotcontent/NAME, -n gives it another namespace. You are told to check the data if its deletion
had begun (deletionHadBegun in JSON), or if it was never ready (wasNeverReady). A member that its group
still holds is refused. With --all and -o, snapshots are reported on standard error.

It needs get, list and patch on PVs, and get, list, create and patch on claims. --replace and --cancel
also need delete on claims, and list on pods and quotas. A deleted PV needs create and delete on PVs,
and a deleted namespace create on namespaces. For a volume that is not protected yet it lists Leases,
and says "may be gone" unless they show that Outrigger is the provisioner. A snapshot needs the rights
to read and write VolumeSnapshots and their contents.

The exit code is 0 when it is done, 3 if a snapshot is not ready within --timeout, and 1 on an error.`

const trashListHelp = `List the trash: the deleted volumes and snapshots that csi-outrigger.io/delete-after keeps until
a deadline. It names the volumes that share their storage with another.

A snapshot without a deadline has one of these states in JSON. restore takes it, and keep and extend do not.

- due: it is deleted, and the sidecar has yet to put it in the trash.
- deleting: its time is over, and the driver has not deleted it yet. restore --all leaves it out.
- restoring: its restore was interrupted, so run that again. If you delete its content, its policy
  and its delete-after apply.

It needs list on PVs, and for snapshots on VolumeSnapshotContents. It reads StorageClasses if it may.`

const trashEditHelp = `A snapshot can also be named as volumesnapshotcontent/NAME. It needs the rights of trash list, and
get and patch on the PV or the content.`

const trashKeepHelp = `Take a volume or a snapshot out of the trash, and keep it for good. The PV stays Released, with the
policy Retain. By a PV's name, it also takes a superseded volume: one that waits for others that need its storage.

` + trashEditHelp

const trashExtendHelp = `Keep a volume or a snapshot in the trash for longer.

` + trashEditHelp

const trashPurgeHelp = `Erase the data of a volume or a snapshot in the trash now. It asks first, and Outrigger must be running.
As at its deadline, Outrigger keeps a volume if another PV needs its storage, or may do so.

` + trashEditHelp + `

The exit code is 0 if all is deleted, 2 if a volume is kept, 3 if a deletion still waits, and 1 on an error.`

const dismissHelp = `A failed call may have left a volume, a snapshot or an attached disk, so Outrigger repeats it to find
out. That can hold up the deletion of a source or a namespace. This gives the call up now, if you would
rather look in the backend yourself. Nothing is deleted there, and a Warning names what may be left.

The message that tells of the wait has the name: a volume's, a snapshot content's, or the UID of a vanished
attachment. It refuses whatever a claim, a VolumeSnapshot or an attachment still waits for.

Outrigger must be running. You need patch on the snapshot content, or on the journal: the ConfigMap or
Lease in which Outrigger saves unfinished requests. It also lists journals, and reads the claim or attachment.

The exit code is 0 once the sidecar has given it up, 3 if it has not yet, and 1 on an error.`

const auditHelp = `Show the report that Outrigger stores under --audit-interval: volumes and snapshots that are missing or
not named in this cluster, attached volumes without a VolumeAttachment, and sizes that differ. If the driver
cannot list, it has what Outrigger gave up or retained. -n reads only that namespace's reports.

A report is a ConfigMap. It needs list on those, and for --ignore and --unignore get and update.

The exit code is 0 if there is no finding, 2 if there is one, 3 while a difference awaits a second pass,
and 1 on an error or if the driver could not list its volumes. Unlisted and RetainedVolume do not count.`

const adoptHelp = `Make a PV with policy Retain for a volume that the audit found and this cluster does not name, so that it
can be looked at, used or deleted. Only the claim of --claim can bind to it, or without that flag none.
It refuses a volume that may be that of an existing PV, under another spelling of its handle.

It needs the rights of audit, those to read the class and the claim, and list and create on PVs.`

const rbacHelp = `Print roles and bindings with the permissions that Outrigger uses, apart from Secrets. It is for a driver whose
operator lets you change only the sidecars' images. With -f, it leaves out what the roles and bindings in
that file grant already. No cluster is contacted.`

const migrateHelp = `Replace the csi-provisioner and csi-attacher containers in a driver's manifests with Outrigger, and add
the RBAC that they lack, but never access to Secrets. With --controllers=all, csi-resizer, csi-snapshotter,
the health monitor and livenessprobe go too. Every other byte stays, and a second run changes nothing.
The result goes to standard output and the notes to standard error. It also works as Helm's post-renderer.

It reads YAML or JSON in UTF-8, or in UTF-16 with a byte order mark: several documents, a List or a
ResourceList, up to 32 MiB and 100 sidecars in a pod. Manifests that name no namespace get that of -n,
or else Helm 4's, or else the kubeconfig's.

The added Role covers the driver's journals: the ConfigMaps in which Outrigger saves unfinished requests.
Without --driver, the name comes from a CSIDriver, a class, the driver's arguments or variables, or the
registrar's socket path. If it stays unknown, the Role covers every ConfigMap in the namespace. That
gives a warning, and --output=patch refuses.

The containers become one in this way, and a note tells of each loss:

- A timeout, worker count or the like that differs gets the role's name, as in --attacher-timeout.
- -v, --kube-api-qps and --kube-api-burst take the highest value.
- Resource requests and limits are summed. A limit that only one has is dropped.
- Variables and mounts are joined. The first role's HTTP port stays, and the probes point at it.
- The address of livenessprobe stays, so the driver's probe does too.
- Without a runAsUser it gets 0, as upstream's images run, so that the driver's socket opens.
- Flags that upstream has retired, and probes that run a program, are dropped.
- The defaults of an older upstream release, such as --default-fstype=ext4, are spelled out. The
  release is read from the image's tag.
- With --controllers, sidecars also join an Outrigger that the pod has already, which gets --image.
- Upstream's csi-sidecars is replaced with all its controllers.

Sidecars in separate pods stay separate. So do two in one pod that differ in the socket, leader election,
kubeconfig, a feature gate, a variable, a mount or the security context. csi-resizer stays beside AWS's
volume-modifier-for-k8s, which depends on its Lease, and a health monitor stays if it watches nodes.

Restarting a node plugin can break every mount on its node. So a DaemonSet changes only if it runs a
controller role, or with --node-plugins. Once you have given that flag, keep giving it, or the DaemonSet
changes back and restarts.

--arg also adds the RBAC that its flag needs. A role's flag goes to the container with that role, and the
auditor runs beside the provisioner. Outrigger's flags among a sidecar's arguments pass through as well, but
upstream refuses them, so take them out before a rollback.

--monitoring gives a container without --http-endpoint the port 9811, or the next free one. On the host's
network it gets one from 20000 up, and declares none. This flag and --arg also work on migrated manifests.

--check changes nothing, and asks the cluster whether:

- the API server would refuse the workload or its pod, or a role would lack a permission that it must have.
- a node plugin would restart, or the cluster has no such workload.
- an old and a new pod would not compete for one Lease, or another workload runs the same role.

Only --check contacts the cluster. It uses dry runs, so it needs the permission to update the workloads.
It does not pull the image or call the driver.

As a KRM function, it follows a Kustomize base by itself. List this file under transformers, and give
kustomize build the flags --enable-alpha-plugins and --enable-exec:

  apiVersion: v1
  kind: ConfigMap
  metadata:
    name: outrigger
    annotations:
      config.kubernetes.io/function: "exec: {path: kubectl-outrigger, args: [migrate]}"
  # Also: image, from-version, arg, monitoring, monitoring-labels, node-plugins.
  data: {driver: csi.example.com, namespace: storage, controllers: all}

To migrate by hand, follow the list above: give one container the arguments of all, name their roles in
--controllers, and turn the address of livenessprobe into --liveness-endpoint. Upstream's RBAC is enough
to run, and the log prints the rules that are missing.

The exit code is 0 when it is done, 2 if --check finds something, and 1 on an error. It writes nothing if a
sidecar has an unknown flag or a value with which Outrigger would not start, is started by a shell, or
defines a YAML anchor that is used elsewhere.`
