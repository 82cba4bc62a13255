# values.schema.json and docs/values.md are generated from this file by
# `go run ./test/cmd/valuesdoc`. A key with a comment is a value, and a key
# without one is a group. A "@schema" line adds to the value's JSON schema.

driver:
  # Required. The name that the driver reports, which is also the `provisioner` of its StorageClasses.
  # @schema {maxLength: 63, pattern: '^([A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?(\.[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?)*)?$'}
  name: ""
  # Required, unless `embedded`. The driver's image, with its tag.
  image: ""
  # Replaces the image's entry point.
  # @schema {items: {type: string}}
  command: []
  # The driver's arguments. It must listen on `socket.path`, which it also gets as `$(CSI_ENDPOINT)`.
  # @schema {items: {type: string}}
  args: []
  # Environment variables, besides `CSI_ENDPOINT` and `NODE_NAME`. One with the same name replaces those.
  # @schema {items: {type: object, required: [name]}}
  env: []
  # Mounts, besides the socket's folder. Declare their volumes in `extraVolumes`.
  # @schema {items: {type: object, required: [name, mountPath]}}
  volumeMounts: []
  # The driver's requests and limits.
  resources: {}
  # The driver's security context. The sidecar follows its `runAsUser`, in order to open the socket.
  securityContext: {}
  # Any other field of the driver's container, such as `envFrom`, `ports`, `imagePullPolicy` or probes.
  container: {}

# `Deployment` for a controller plugin. `DaemonSet` for node-local storage: each node's pod provisions
# for that node (`--node-deployment`), with no election and no attacher.
# @schema {enum: [Deployment, DaemonSet]}
mode: Deployment
# Leave the workload, its ServiceAccount and its roles to a parent chart, which includes these named templates with
# `.Subcharts.outrigger` as their argument: `outrigger.container` in the pod's `containers`, `outrigger.volumes` in its
# `volumes`, `outrigger.driverProbe` in the driver's container, `outrigger.clusterRules` in a ClusterRole's `rules`, and
# `outrigger.namespaceRules` in those of a Role in the release's namespace. Each gives the items of a list, but the probe's
# gives the field `livenessProbe` under `liveness.enabled`. If `socket.volumeName` names a volume that the pod has, only
# `recycler.podTemplate` needs `outrigger.volumes`. Roles in other namespaces still come from this chart, bound to
# `serviceAccount.name`, and so do the CSIDriver, classes and monitoring objects that you turn on.
embedded: false
# Not read by this chart. It is there for the `condition` of a parent chart's dependency.
enabled: true
# Find how many calls each class serves at once. With `false`, each role has upstream's fixed number of workers.
adaptiveConcurrency: true

image:
  # Outrigger's image.
  # @schema {minLength: 1}
  repository: ghcr.io/csi-outrigger/outrigger
  # Its tag. Empty means the chart's `appVersion`.
  tag: ""
  # Its digest, which pins the tag.
  # @schema {pattern: '^(sha256:[0-9a-f]{64})?$'}
  digest: ""
  # Its pull policy.
  # @schema {enum: [Always, IfNotPresent, Never]}
  pullPolicy: IfNotPresent

socket:
  # The driver's socket, in every container. Its folder is a shared volume.
  # @schema {pattern: '^(/[^/]+){2,}$', maxLength: 107}
  path: /csi/csi.sock
  # The name of that volume.
  # @schema {minLength: 1}
  volumeName: socket-dir
  # The source of that volume, such as a `hostPath` where the kubelet needs the socket too. Empty means an `emptyDir`.
  volume: {}

provisioner:
  # Create and delete volumes.
  enabled: true
  # Serve new claims. With `false`, existing volumes are still attached and deleted.
  dynamic: true
  # Tell a driver that has topology where to place volumes. Grants reading Nodes and CSINodes.
  topology: true
  # Allow restoring from a VolumeSnapshot. Grants reading snapshots, and holding them with a finalizer.
  snapshots: true
  # Allow a data source in another namespace. Turns the feature gate on, and grants listing ReferenceGrants.
  crossNamespaceSources: false
  # Allow claims that name a VolumeAttributesClass. Grants reading those.
  volumeAttributesClasses: true
  # Allow `${namespace...}` tokens in class templates. Grants reading Namespaces.
  namespaceTokens: true
  # Send the claim's and the PV's names to the driver as parameters.
  extraCreateMetadata: false
  # The file system of a volume whose class names none.
  defaultFsType: ""
  # The timeout of CreateVolume and DeleteVolume. Empty means the flag's default.
  # @schema {$ref: '#/definitions/duration'}
  timeout: ""

attacher:
  # Attach and detach volumes. Turn it off if the CSIDriver has `attachRequired: false`. Always off in a DaemonSet.
  enabled: true
  # The timeout of ControllerPublishVolume and ControllerUnpublishVolume. Empty means the flag's default.
  # @schema {$ref: '#/definitions/duration'}
  timeout: ""

resizer:
  # Expand volumes, and change their VolumeAttributesClass. It is idle if the driver can do neither. Always off in a DaemonSet.
  enabled: true
  # Send the claim's and the PV's names to the driver with each change of class.
  extraModifyMetadata: false
  # The timeout of ControllerExpandVolume and ControllerModifyVolume. Empty means the flag's default.
  # @schema {$ref: '#/definitions/duration'}
  timeout: ""

snapshotter:
  # Take and delete snapshots. It is idle unless the driver has them, and the cluster has upstream's snapshot-controller and its CRDs.
  enabled: true
  # Serve group snapshots too. Grants reading and patching their contents.
  groups: true
  # Send the snapshot's and its content's names to the driver as parameters.
  extraCreateMetadata: false
  # The timeout of each call for a snapshot. Empty means the flag's default.
  # @schema {$ref: '#/definitions/duration'}
  timeout: ""

liveness:
  # Probe the driver on behalf of the kubelet, which restarts a driver that hangs.
  enabled: false
  # The port of that probe. With `hostNetwork` it is a port of the node.
  # @schema {minimum: 1, maximum: 65535}
  port: 9808
  # The time limit of one probe.
  # @schema {$ref: '#/definitions/duration'}
  timeout: 3s

recycler:
  # Wipe released PVs whose policy is Recycle, and make them Available again.
  enabled: false
  # Where the wiping pods and their claims are made. Empty means the release's namespace. The namespace must exist.
  namespace: ""
  # The image of the wiping pod. Empty means the flag's default.
  image: ""
  # A Pod manifest that the wiping pod starts from. Outrigger sets its name, namespace, `activeDeadlineSeconds`, the
  # volume `vol` and `restartPolicy: Never`. It has at most one container, whose image defaults to `recycler.image`.
  # `command` or `args` replaces the built-in script, and must exit with 0 only if the volume is empty. `vol` is at `/scrub`
  # unless you mount it elsewhere, with no `subPath`, no `readOnly` and no other mount inside it. The container's
  # `securityContext`, or a user for the pod, replaces the default. `automountServiceAccountToken` is false unless set.
  # The rest is kept. An unknown field, or a breach of these rules, stops Outrigger at start.
  podTemplate: {}
  # The base of a wipe's deadline. Empty means the flag's default.
  # @schema {$ref: '#/definitions/duration'}
  timeout: ""
  # What each GiB adds to that deadline. Empty means the flag's default.
  # @schema {$ref: '#/definitions/duration'}
  timeoutPerGiB: ""

auditor:
  # Compare the backend with the cluster, and store a report for `kubectl outrigger audit`. It changes nothing.
  enabled: false
  # How often.
  # @schema {$ref: '#/definitions/duration'}
  interval: 1h

healthmonitor:
  # Warn on a claim when the driver reports that its volume is unhealthy. The auditor turns it on too, unless extraArgs has
  # `--check-health=false`.
  enabled: false
  # The pause between two checks. Empty means the flags' defaults.
  # @schema {$ref: '#/definitions/duration'}
  interval: ""

capacity:
  # Publish CSIStorageCapacity objects for the scheduler. The driver must have GET_CAPACITY.
  enabled: false
  # Who owns those objects: -1 nobody, 0 the pod, 1 its controller, 2 its Deployment. Unset means 2, or 1 in a DaemonSet.
  # @schema {type: [integer, "null"], minimum: -1, maximum: 2}
  ownerLevel: null

journal:
  # `required` refuses to start without the journal's ConfigMap. `auto` warns, and uses a Lease if it may.
  # With `off`, a crash can leak a volume.
  # In a values file write `"off"` in quotes, or YAML reads it as a boolean.
  # @schema {enum: [required, auto, "off"]}
  mode: required

leaderElection:
  # Elect one working replica for each role. Needed with more than one replica. Always off in a DaemonSet.
  enabled: true

http:
  # Serve metrics and health checks. With `false` the sidecar has no port and no probes.
  enabled: true
  # Their port. With `hostNetwork` it is a port of the node, so each replica needs a node of its own.
  # @schema {minimum: 1, maximum: 65535}
  port: 9890

log:
  # Verbosity.
  # @schema {minimum: 0}
  level: 0
  # Format.
  # @schema {enum: [text, json]}
  format: text

# More flags for the sidecar. They come last, so they win. RBAC does not follow them.
# @schema {items: {type: string, pattern: '^-'}}
extraArgs: []
# More environment variables for the sidecar.
# @schema {items: {type: object, required: [name]}}
extraEnv: []
# More mounts for the sidecar.
# @schema {items: {type: object, required: [name, mountPath]}}
extraVolumeMounts: []
# The sidecar's requests and limits. The Go runtime follows the memory limit.
resources:
  requests: {cpu: 20m, memory: 80Mi}
  limits: {memory: 512Mi}
# The sidecar's security context. Unless `runAsUser` is set here, it is the driver's or the pod's. If neither names
# one, the sidecar runs as root with only `DAC_OVERRIDE`, which opens a socket of any owner.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
# The sidecar's liveness probe. It passes while the driver is down, because a restart would not help.
livenessProbe:
  httpGet: {path: /healthz, port: outrigger-http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
# The sidecar's readiness probe. It passes once the driver answers and the caches are loaded, on standbys too.
readinessProbe:
  httpGet: {path: /readyz, port: outrigger-http}
  periodSeconds: 5
  timeoutSeconds: 5

# More containers, such as the resizer, the snapshotter or a liveness probe. Each gets the socket's folder,
# and the sidecar's security context unless it has its own.
# @schema {items: {type: object, required: [name, image]}}
extraContainers: []
# The pod's init containers.
# @schema {items: {type: object, required: [name, image]}}
initContainers: []
# More volumes for the pod.
# @schema {items: {type: object, required: [name]}}
extraVolumes: []
# The Deployment's replicas. One works and the others stand by.
# @schema {minimum: 0}
replicas: 2
# How pods are replaced. The default starts no extra pod, so it cannot stall on a full cluster.
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
# How strictly replicas keep to separate nodes.
# @schema {enum: [preferred, required, none]}
antiAffinity: preferred
# The pod's affinity. A `podAntiAffinity` here replaces the one from `antiAffinity`.
affinity: {}
# The pod's node selector.
# @schema {$ref: '#/definitions/strings'}
nodeSelector:
  kubernetes.io/os: linux
# The pod's tolerations.
tolerations: []
# The pod's topology spread constraints.
topologySpreadConstraints: []
# The pod's priority class.
priorityClassName: system-cluster-critical
# Use the node's network.
hostNetwork: false
# The pod's security context.
podSecurityContext: {}
# More labels for the pod.
# @schema {$ref: '#/definitions/strings'}
podLabels: {}
# Annotations for the pod.
# @schema {$ref: '#/definitions/strings'}
podAnnotations: {}
# The pod's image pull Secrets.
# @schema {items: {type: object, required: [name]}}
imagePullSecrets: []
# Any other field of the pod's spec, such as `dnsConfig`, `hostPID` or `terminationGracePeriodSeconds`.
podSpec: {}
# The name of the release's objects. Empty means `<release>-outrigger`.
# @schema {maxLength: 52}
fullnameOverride: ""
# More labels for every object.
# @schema {$ref: '#/definitions/strings'}
commonLabels: {}

podDisruptionBudget:
  # Keep a drain from evicting all replicas at once. Made only for a Deployment with more than one.
  enabled: true
  # How many replicas may be away.
  # @schema {type: [integer, string]}
  maxUnavailable: 1

serviceAccount:
  # Create the ServiceAccount.
  create: true
  # Its name. Empty means the name of the release's objects. Under `embedded`, the parent chart's ServiceAccount.
  name: ""
  # Its annotations, such as a cloud identity for the driver.
  # @schema {$ref: '#/definitions/strings'}
  annotations: {}

rbac:
  # Create the roles and their bindings.
  create: true
  secrets:
    # Grant `get` on Secrets, for classes and PVs that name one.
    enabled: true
    # Grant it only in these namespaces, which must exist. Empty means everywhere.
    # @schema {items: {type: string, minLength: 1}, uniqueItems: true}
    namespaces: []
  # More cluster-wide rules, for the driver and `extraContainers`.
  # @schema {items: {type: object, required: [verbs]}}
  extraClusterRules: []
  # More rules in the release's namespace.
  # @schema {items: {type: object, required: [verbs]}}
  extraNamespaceRules: []

csiDriver:
  # Create the CSIDriver object. Leave it off if the driver's node plugin brings one.
  create: false
  # Whether Kubernetes waits for an attach before mounting. Unset means whether the attacher runs.
  # @schema {type: [boolean, "null"]}
  attachRequired: null
  # Whether the scheduler checks capacity. Unset means `capacity.enabled`.
  # @schema {type: [boolean, "null"]}
  storageCapacity: null
  # When the kubelet changes a volume's group.
  # @schema {enum: [ReadWriteOnceWithFSType, File, None]}
  fsGroupPolicy: ReadWriteOnceWithFSType
  # Whether the driver can mount with `-o context`.
  seLinuxMount: false
  # Whether the driver gets the pod's name and namespace at mount.
  podInfoOnMount: false
  # Any other field of its spec, such as `volumeLifecycleModes` or `tokenRequests`.
  spec: {}

# StorageClasses of this driver. Each has a `name`, and may have `default`, `labels`, `annotations`, `parameters`,
# `reclaimPolicy`, `volumeBindingMode`, `allowVolumeExpansion`, `mountOptions` and `allowedTopologies`.
# @schema items:
# @schema   type: object
# @schema   required: [name]
# @schema   additionalProperties: false
# @schema   properties:
# @schema     name: {type: string, minLength: 1}
# @schema     default: {type: boolean}
# @schema     labels: {$ref: '#/definitions/strings'}
# @schema     annotations: {$ref: '#/definitions/strings'}
# @schema     parameters: {$ref: '#/definitions/strings'}
# @schema     reclaimPolicy: {enum: [Delete, Retain]}
# @schema     volumeBindingMode: {enum: [Immediate, WaitForFirstConsumer]}
# @schema     allowVolumeExpansion: {type: boolean}
# @schema     mountOptions: {type: array, items: {type: string}}
# @schema     allowedTopologies: {type: array}
storageClasses: []

# VolumeSnapshotClasses of this driver. Each has a `name`, and may have `default`, `labels`, `annotations`, `parameters`
# and `deletionPolicy`, which is Delete unless given. They need the snapshot CRDs.
# @schema items:
# @schema   type: object
# @schema   required: [name]
# @schema   additionalProperties: false
# @schema   properties:
# @schema     name: {type: string, minLength: 1}
# @schema     default: {type: boolean}
# @schema     labels: {$ref: '#/definitions/strings'}
# @schema     annotations: {$ref: '#/definitions/strings'}
# @schema     parameters: {$ref: '#/definitions/strings'}
# @schema     deletionPolicy: {enum: [Delete, Retain]}
volumeSnapshotClasses: []

podMonitor:
  # Create a PodMonitor. Needs the Prometheus Operator's CRDs.
  enabled: false
  # The scrape interval. Empty means Prometheus's own.
  # @schema {$ref: '#/definitions/duration'}
  interval: ""
  # Labels by which your Prometheus selects it.
  # @schema {$ref: '#/definitions/strings'}
  labels: {}
  # The labels of the pods to scrape. Empty means this chart's pods. Required under `embedded`.
  # @schema {$ref: '#/definitions/strings'}
  podLabels: {}

alerts:
  # Create a PrometheusRule. Needs the Prometheus Operator's CRDs.
  enabled: false
  # Labels by which your Prometheus selects it.
  # @schema {$ref: '#/definitions/strings'}
  labels: {}
  # PromQL label matchers that pick this release's series, such as `job="csi"`. Empty means the PodMonitor's job.
  selector: ""
  # The names of alerts to leave out.
  # @schema {items: {type: string}}
  disabled: []

dashboard:
  # Create a ConfigMap with a Grafana dashboard. One release is enough: it shows every driver.
  enabled: false
  # Labels by which Grafana finds it.
  # @schema {$ref: '#/definitions/strings'}
  labels:
    grafana_dashboard: "1"
