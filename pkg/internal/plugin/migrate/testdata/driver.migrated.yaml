# An invented driver, in the layout of a hand-kept manifest.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: Disk.example.com}
---
kind: ClusterRole
apiVersion: rbac.authorization.k8s.io/v1
metadata:
    name: disk   # odd spacing stays
rules:
-   apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims, events, nodes]
    verbs: ["*"]
-   apiGroups: [storage.k8s.io]
    resources: [storageclasses, volumeattachments, volumeattachments/status, csinodes]
    verbs: ["*"]
-   apiGroups: [snapshot.storage.k8s.io]
    resources: ["*"]
    verbs: ["*"]
---
kind: ClusterRoleBinding
apiVersion: rbac.authorization.k8s.io/v1
metadata: {name: disk}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: disk}
subjects: [{kind: ServiceAccount, name: disk, namespace: storage}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disk-controller
  namespace: storage
  annotations: {owner: "Équipe stockage 💾"}
spec:
  selector:
    matchLabels: &labels {app: disk}
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: disk
      containers:
        # Creates and deletes volumes.
        - name: outrigger
          image: example.com/outrigger:v1
          args:
            - --controllers=provisioner,attacher
            - --csi-address=$(ADDRESS)
            - --provisioner-timeout=2m # large disks are slow
            - --leader-election
            - --http-endpoint=:8080
            - --attacher-worker-threads=50 # the API allows no more
          env:
            - name: ADDRESS
              value: /csi/csi.sock
          ports:
            - {name: provisioner, containerPort: 8080}
          resources:
            requests:
              cpu: 15m
              memory: 48Mi
          volumeMounts:
            - name: socket
              mountPath: /csi
          securityContext:
            runAsUser: 0
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: 8080}

        - name: driver
          image: example.com/disk:1.0
          args: ['--endpoint',   "unix:///csi/csi.sock"]

      # The sidecars find the driver here.
      volumes:
        - name: socket
          emptyDir: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outrigger-storage-disk-controller
rules:
  - apiGroups: [""]
    resources: [persistentvolumes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattributesclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outrigger-storage-disk-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: outrigger-storage-disk-controller
subjects:
  - kind: ServiceAccount
    name: disk
    namespace: storage
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outrigger-disk-controller
  namespace: storage
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [outrigger-disk.example.com]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [outrigger.attacher.disk.example.com]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outrigger-disk-controller
  namespace: storage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: outrigger-disk-controller
subjects:
  - kind: ServiceAccount
    name: disk
    namespace: storage
