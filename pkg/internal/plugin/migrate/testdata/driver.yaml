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
        - name: csi-provisioner
          image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
          args:
            - --csi-address=$(ADDRESS)
            - --timeout=2m # large disks are slow
            - --leader-election
            - --http-endpoint=:8080
          env:
            - name: ADDRESS
              value: /csi/csi.sock
          ports:
            - {name: provisioner, containerPort: 8080}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - name: socket
              mountPath: /csi

        - name: driver
          image: example.com/disk:1.0
          args: ['--endpoint',   "unix:///csi/csi.sock"]

        - name: csi-attacher
          image: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
          args:
            - --csi-address=$(ADDRESS)
            - --worker-threads=50 # the API allows no more
            - --leader-election
            - --http-endpoint=:8081
          env:
            - name: ADDRESS
              value: /csi/csi.sock
          ports:
            - {name: attacher, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: attacher}
          resources:
            requests: {cpu: 5m, memory: 16Mi}
          volumeMounts:
            - name: socket
              mountPath: /csi
      # The sidecars find the driver here.
      volumes:
        - name: socket
          emptyDir: {}
