package diagnose

// All that a finding can advise. Each constant needs a row in test/advice, which follows it.
// A line is one thing to do, and a command stands at the end of its line.

// For a claim that has no volume yet.
const (
	nameAClass harmless = "Set its storageClassName (there are: %s), " +
		"or annotate a class with storageclass.kubernetes.io/is-default-class=true."
	createClass      harmless = "Create the class, or recreate the claim with another (there are: %s)."
	correctClassName harmless = "Did you mean \"%s\"? A claim's class cannot be edited: delete the claim, which has no volume, " +
		"and create it again."
	correctProvisioner harmless = "Did you mean \"%s\"? A class's provisioner cannot be edited: delete the class and create it again. " +
		"The claim can stay."
	installProvisioner harmless = "Install it, or recreate the class with another (there are: %s)."
	createStaticVolume harmless = "Create a PV with the claim's class, size, access modes and volume mode, or use a class that provisions."
	createConsumer     harmless = "Create a pod that uses the claim."
	useNodeSelector    harmless = "Replace nodeName with a nodeSelector for kubernetes.io/hostname."
	chooseOtherVolume  harmless = "Recreate the claim with another volumeName, or with none."
	matchVolume        harmless = "Recreate the claim with the PV's class, size, access modes and volume mode."
	makeWayForRestore  harmless = "Delete this claim, which has no volume: kubectl delete pvc %s -n %s\n" +
		"Then restore the PV's own claim: kubectl outrigger restore pv/%s"
	askAdministrator harmless = "Ask an administrator to run this command, since it needs to read more than you may."
)

// For a pod and its node.
const (
	findClaim harmless = "If it was deleted, first see what is left: kubectl outrigger explain pvc/%s -n %s\n" +
		"Otherwise create it, or correct the pod."
	describePod      harmless = "If that lasts, look elsewhere: kubectl describe pod %s -n %s"
	describeWorkload harmless = "If that lasts, look elsewhere: kubectl get events -n %s --field-selector reason=FailedCreate"
	fitNode          harmless = "Make a node fit the pod and the topology of its volumes, or relax the pod's constraints."
	readNodePlugin   harmless = "Read the log of the driver's node plugin on %s. The kubelet retries by itself."
	checkNodePlugin  harmless = "Check that its node plugin runs there, and tolerates the node's taints: " +
		"kubectl get pods -A --field-selector spec.nodeName=%s"
	reschedulePod harmless = "Delete the pod that was placed there, so that it is scheduled anew."
	stopOtherUser harmless = "Stop what uses it on %s. Kubernetes detaches it once that node has unmounted it."
	stopOtherPod  harmless = "Stop pod %s, which uses it there, or run both on one node. A Deployment needs the strategy Recreate."
	reviveNode    harmless = "%s is not Ready. Bring it back, and stop what uses the volume there."
	returnNode    harmless = "Bring the machine back into the cluster, with its disk and under its old name and labels."

	fenceNode lastResort = "This can destroy the volume's data if the machine still runs. Only if it is surely shut down: " +
		"kubectl taint node %s node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
	abandonVolume lastResort = "This destroys the claim's way to its data, for good. Only if the disk is lost, delete the claim, " +
		"and then its pods, to start with an empty one: kubectl delete pvc %s -n %s --wait=false"
)

// For the driver and its sidecar.
const (
	checkController harmless = "Check that its controller pod runs, and read the sidecar's log: " +
		"a missing permission or a hung call shows only there."
	readDriverLog  harmless = "Read the log of the driver's container in its controller pod."
	readCrashLog   harmless = "Read why: kubectl logs -n %s %s --all-containers --previous"
	findController harmless = "A sidecar also gives up its Lease when the driver stays down. " +
		"Look at the driver's controller pods: kubectl get pods -n %s"
	mendVolume   harmless = "Keep the claim, back up its data if you can, and ask the storage's administrator to check the volume."
	findRival    harmless = "Find the other sidecar, and stop it: kubectl outrigger doctor %s"
	createSecret harmless = "Create it, with the driver's keys in place of KEY=VALUE: " +
		"kubectl create secret generic %s -n %s --from-literal=KEY=VALUE"
	mendJournal harmless = "If a later Outrigger wrote it, use that release of the sidecar and of this plugin. " +
		"If it was edited, put back what it held."

	deleteJournal lastResort = "This destroys the only record of volumes that may have no PV, so they can leak. " +
		"Save a copy, and then start a new journal: kubectl delete %s %s -n %s"
)

// For a driver's error that comes without advice, as upstream's do.
const (
	mendRequest      harmless = "The driver refuses the request as it stands: check the class's parameters, and the access modes and size."
	mendSize         harmless = "Ask for a size that the driver supports."
	freeCapacity     harmless = "Free capacity or raise the quota in the storage backend. The sidecar retries by itself."
	mendCredentials  harmless = "Check the driver's credentials and their rights. The sidecar retries by itself."
	raiseTimeout     harmless = "If the backend is only slow, raise the sidecar's --timeout."
	checkExistence   harmless = "Check that the volume, its source and the node still exist in the backend. The sidecar retries by itself."
	checkBackendUse  harmless = "Check in the backend whether the volume is still in use. The sidecar retries by itself."
	removeOtherCause harmless = "Remove that cause; the driver's log may say more. The sidecar retries by itself."
)

// For a volume that is missing, deleted or kept.
const (
	recreateVolume harmless = "If the volume is still in the backend, create a PV of that name for it, with the policy Retain."
	recoverBackend harmless = "Look for it in the backend. If it was deleted there, bring it back under the same handle, " +
		"from the backend's trash or a backup. The audit's next pass ends this finding."
	rescueVolume  harmless = "Keep the claim and its pods, and give the claim its PV back: kubectl outrigger restore pv/%s"
	restoreVolume harmless = "To get it back: kubectl outrigger restore %s"
	keepTrashed   harmless = "To keep it for good: kubectl outrigger trash keep %s"
	keepVolume    harmless = "To keep the data, first set the policy to Retain: " +
		`kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}'`
	reserveAgain harmless = "To use it again, create a claim of its old name and size, and let that bind: " +
		`kubectl patch pv %s -p '{"spec":{"claimRef":{"uid":null}}}'`
	leaveShared     harmless = "Keep the policy Retain, and look in the backend for what else uses its storage."
	leaveSuperseded harmless = "Keep the policy Retain. To be rid of the PV alone, which erases nothing: kubectl delete pv %s"

	eraseRetained lastResort = "This destroys its data. If nobody needs that, set the policy to Delete: " +
		`kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}'`
	eraseByHand lastResort = "This destroys its data. If nobody needs that, delete the storage by hand, and then the PV: kubectl delete pv %s"
	emptyTrash  lastResort = "This destroys its data. If nobody needs that, check that Outrigger runs."
	runRecycler lastResort = "This destroys its data. If nobody needs that, add recycler to Outrigger's --controllers."
	endDeletion lastResort = "Otherwise the deletion destroys the data once it goes on."
)

// For a deletion that a finalizer holds.
const (
	deletePods     harmless = "Delete pod %s."
	checkBinder    harmless = "If nothing uses it, check that kube-controller-manager runs."
	finishClones   harmless = "Let those clones finish, and check that the provisioner runs."
	finishSnapshot harmless = "Let them finish: kubectl get volumesnapshots -n %s"
	checkAttacher  harmless = "Check that the driver's controller is installed and runs."
	checkOwner     harmless = "Check that controller. Remove the finalizer by hand only if it is gone for good."
)

// For resizing and snapshots.
const (
	startPod              harmless = "Start a pod that uses the claim, or restart it if the driver expands only offline."
	createAttributesClass harmless = "Create it, or name another in the claim."
	runResizer            harmless = "If this lasts, check that its controller pod runs a resizer: add resizer to Outrigger's --controllers."
	runSnapshotController harmless = "Check that snapshot-controller runs. It belongs to the cluster, and not to the driver."
	finishRestores        harmless = "Let those claims get their volumes. See what the first waits for: kubectl outrigger explain pvc/%s -n %s"
	keepSnapshot          harmless = "To keep the snapshot in the backend, first set the policy to Retain: " +
		`kubectl patch volumesnapshotcontent %s --type=merge -p '{"spec":{"deletionPolicy":"Retain"}}'`
)
