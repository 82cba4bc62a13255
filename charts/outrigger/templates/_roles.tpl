{{/* Written by `make generate` from each role's Spec. */}}
{{- define "outrigger.roleTable" -}}
- name: provisioner
  onNode: true
  journal: true
  runsWith: ""
  rules:
    - {group: "", resource: persistentvolumes/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [get, list, watch, create, delete], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [get, list, watch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [update], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: storageclasses, verbs: [list, watch], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: volumeattachments, verbs: [list, watch], in: cluster, name: "", when: [driverPublishes]}
    - {group: "storage.k8s.io", resource: csinodes, verbs: [list, watch], in: cluster, name: "", when: [provisioner.topology, notOnNode]}
    - {group: "", resource: nodes, verbs: [list, watch], in: cluster, name: "", when: [provisioner.topology, notOnNode]}
    - {group: "", resource: nodes, verbs: [get], in: cluster, name: "", when: [provisioner.topology, notOnNode]}
    - {group: "", resource: events, verbs: [list], in: cluster, name: "", when: []}
    - {group: "", resource: secrets, verbs: [get], in: secrets, name: "", when: [rbac.secrets.enabled]}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshots, verbs: [get, list, update], in: cluster, name: "", when: [provisioner.snapshots]}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotcontents, verbs: [get], in: cluster, name: "", when: [provisioner.snapshots]}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotcontents, verbs: [list], in: cluster, name: "", when: [provisioner.snapshots]}
    - {group: "gateway.networking.k8s.io", resource: referencegrants, verbs: [list], in: cluster, name: "", when: [provisioner.crossNamespaceSources]}
    - {group: "", resource: namespaces, verbs: [get], in: cluster, name: "", when: [provisioner.namespaceTokens]}
    - {group: "storage.k8s.io", resource: volumeattributesclasses, verbs: [get], in: cluster, name: "", when: [provisioner.volumeAttributesClasses]}
    - {group: "storage.k8s.io", resource: csistoragecapacities, verbs: [list, watch, create, update, delete], in: work, name: "", when: [capacity.enabled]}
    - {group: "storage.k8s.io", resource: csistoragecapacities, verbs: [get], in: work, name: "", when: [capacity.enabled]}
    - {group: "", resource: pods, verbs: [get], in: work, name: "", when: [capacity.enabled, capacityReadsPod]}
    - {group: "apps", resource: replicasets, verbs: [get], in: work, name: "", when: [capacity.enabled, capacityReadsReplicaSet]}
    - {group: "", resource: configmaps, verbs: [create], in: own, name: "", when: [journaled]}
    - {group: "", resource: configmaps, verbs: [get, update], in: own, name: "outrigger-driver-name", when: [journaled]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
    - {group: "", resource: configmaps, verbs: [get], in: own, name: "outrigger.attacher.driver-name", when: [journaled, driverPublishes]}
- name: attacher
  onNode: false
  journal: true
  runsWith: ""
  rules:
    - {group: "", resource: persistentvolumes/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: volumeattachments, verbs: [get, list, watch, patch], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: volumeattachments/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [get, list, watch, patch], in: cluster, name: "", when: [driverPublishes]}
    - {group: "storage.k8s.io", resource: csinodes, verbs: [list, watch], in: cluster, name: "", when: [driverPublishes]}
    - {group: "storage.k8s.io", resource: csinodes, verbs: [get], in: cluster, name: "", when: [driverPublishes]}
    - {group: "", resource: nodes, verbs: [list, watch], in: cluster, name: "", when: [driverPublishes]}
    - {group: "", resource: nodes, verbs: [get], in: cluster, name: "", when: [driverPublishes]}
    - {group: "", resource: secrets, verbs: [get], in: secrets, name: "", when: [rbac.secrets.enabled]}
    - {group: "", resource: configmaps, verbs: [create], in: own, name: "", when: [journaled, driverPublishes]}
    - {group: "", resource: configmaps, verbs: [get, update], in: own, name: "outrigger.attacher.driver-name", when: [journaled, driverPublishes]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
- name: resizer
  onNode: false
  journal: false
  runsWith: ""
  rules:
    - {group: "", resource: persistentvolumes/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [get, list, watch, patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [get, list, watch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: volumeattachments, verbs: [list, watch], in: cluster, name: "", when: [driverPublishes]}
    - {group: "storage.k8s.io", resource: volumeattributesclasses, verbs: [get], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: storageclasses, verbs: [list, watch], in: cluster, name: "", when: [driverModifies]}
    - {group: "", resource: namespaces, verbs: [list, watch], in: cluster, name: "", when: [provisioner.namespaceTokens]}
    - {group: "", resource: secrets, verbs: [get], in: secrets, name: "", when: [rbac.secrets.enabled]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
- name: snapshotter
  onNode: true
  journal: false
  runsWith: ""
  rules:
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotcontents, verbs: [get, list, watch, patch], in: cluster, name: "", when: []}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotcontents/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotclasses, verbs: [get, list, watch], in: cluster, name: "", when: []}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshots, verbs: [get], in: cluster, name: "", when: []}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotcontents, verbs: [create, delete], in: cluster, name: "", when: []}
    - {group: "", resource: secrets, verbs: [get], in: secrets, name: "", when: [rbac.secrets.enabled]}
    - {group: "groupsnapshot.storage.k8s.io", resource: volumegroupsnapshotcontents, verbs: [get, list, watch, patch], in: cluster, name: "", when: [snapshotter.groups]}
    - {group: "groupsnapshot.storage.k8s.io", resource: volumegroupsnapshotcontents/status, verbs: [patch], in: cluster, name: "", when: [snapshotter.groups]}
    - {group: "groupsnapshot.storage.k8s.io", resource: volumegroupsnapshotclasses, verbs: [get], in: cluster, name: "", when: [snapshotter.groups]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
- name: recycler
  onNode: false
  journal: false
  runsWith: ""
  rules:
    - {group: "", resource: persistentvolumes/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [get, list, watch, patch], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: volumeattachments, verbs: [list, watch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [get], in: cluster, name: "", when: []}
    - {group: "", resource: pods, verbs: [get, list, watch, create, delete], in: work, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [get, list, watch, create, delete], in: work, name: "", when: []}
    - {group: "", resource: events, verbs: [list], in: work, name: "", when: []}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
    - {group: "", resource: configmaps, verbs: [get], in: own, name: "outrigger.attacher.driver-name", when: [journaled, driverPublishes]}
- name: auditor
  onNode: true
  journal: false
  runsWith: ""
  rules:
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [list, watch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [get], in: cluster, name: "", when: []}
    - {group: "storage.k8s.io", resource: volumeattachments, verbs: [list, watch], in: cluster, name: "", when: [driverPublishes]}
    - {group: "", resource: configmaps, verbs: [create], in: own, name: "", when: []}
    - {group: "", resource: configmaps, verbs: [get, update], in: own, name: "outrigger.audit.driver-name", when: []}
    - {group: "", resource: configmaps, verbs: [get], in: own, name: "outrigger-driver-name", when: [journaled]}
    - {group: "", resource: configmaps, verbs: [get], in: own, name: "outrigger.attacher.driver-name", when: [journaled]}
    - {group: "", resource: events, verbs: [list], in: cluster, name: "", when: []}
    - {group: "snapshot.storage.k8s.io", resource: volumesnapshotcontents, verbs: [list], in: cluster, name: "", when: []}
    - {group: "groupsnapshot.storage.k8s.io", resource: volumegroupsnapshotcontents, verbs: [list], in: cluster, name: "", when: []}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
- name: healthmonitor
  onNode: true
  journal: false
  runsWith: "auditor"
  rules:
    - {group: "", resource: persistentvolumes/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "", resource: events, verbs: [create, patch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumes, verbs: [list, watch], in: cluster, name: "", when: []}
    - {group: "", resource: events, verbs: [list], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims, verbs: [list, watch], in: cluster, name: "", when: []}
    - {group: "", resource: persistentvolumeclaims/status, verbs: [patch], in: cluster, name: "", when: []}
    - {group: "coordination.k8s.io", resource: leases, verbs: [get, create, update], in: leases, name: "", when: [elected]}
    - {group: "coordination.k8s.io", resource: leases, verbs: [list, watch], in: leases, name: "", when: [elected]}
{{- end -}}
