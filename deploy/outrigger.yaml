---
# Source: outrigger/templates/poddisruptionbudget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "outrigger"
  namespace: "outrigger"
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: outrigger
      app.kubernetes.io/instance: "outrigger"

---
# Source: outrigger/templates/serviceaccount.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "outrigger"
  namespace: "outrigger"
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0

---
# Source: outrigger/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0
  name: outrigger.outrigger
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, update, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: [""]
    resources: [persistentvolumes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  - apiGroups: ["groupsnapshot.storage.k8s.io"]
    resources: [volumegroupsnapshotclasses]
    verbs: [get]
  - apiGroups: ["groupsnapshot.storage.k8s.io"]
    resources: [volumegroupsnapshotcontents]
    verbs: [get, list, patch, watch]
  - apiGroups: ["groupsnapshot.storage.k8s.io"]
    resources: [volumegroupsnapshotcontents/status]
    verbs: [patch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources: [volumesnapshotclasses]
    verbs: [get, list, watch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources: [volumesnapshotcontents]
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources: [volumesnapshotcontents/status]
    verbs: [patch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources: [volumesnapshots]
    verbs: [get, list, update]
  - apiGroups: ["storage.k8s.io"]
    resources: [csinodes]
    verbs: [get, list, watch]
  - apiGroups: ["storage.k8s.io"]
    resources: [storageclasses]
    verbs: [list, watch]
  - apiGroups: ["storage.k8s.io"]
    resources: [volumeattachments]
    verbs: [get, list, patch, watch]
  - apiGroups: ["storage.k8s.io"]
    resources: [volumeattachments/status]
    verbs: [patch]
  - apiGroups: ["storage.k8s.io"]
    resources: [volumeattributesclasses]
    verbs: [get]
---
# Source: outrigger/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0
  name: outrigger.outrigger
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "outrigger.outrigger"
subjects:
  - kind: ServiceAccount
    name: "outrigger"
    namespace: "outrigger"
---
# Source: outrigger/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0
  name: outrigger
  namespace: outrigger
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [outrigger-csi.example.com]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [outrigger.attacher.csi.example.com]
    verbs: [get, update]
  - apiGroups: ["coordination.k8s.io"]
    resources: [leases]
    verbs: [create, get, list, update, watch]
---
# Source: outrigger/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0
  name: outrigger
  namespace: outrigger
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "outrigger"
subjects:
  - kind: ServiceAccount
    name: "outrigger"
    namespace: "outrigger"

---
# Source: outrigger/templates/workload.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "outrigger"
  namespace: "outrigger"
  labels:
    app.kubernetes.io/instance: outrigger
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: outrigger
    app.kubernetes.io/version: v0.1.0
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/name: outrigger
      app.kubernetes.io/instance: "outrigger"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: outrigger
        app.kubernetes.io/managed-by: Helm
        app.kubernetes.io/name: outrigger
        app.kubernetes.io/version: v0.1.0
      annotations:
        kubectl.kubernetes.io/default-container: outrigger
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/instance: outrigger
                  app.kubernetes.io/name: outrigger
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - env:
        - name: CSI_ENDPOINT
          value: unix:///csi/csi.sock
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        image: example.com/csi-driver:1.0
        name: driver
        volumeMounts:
        - mountPath: /csi
          name: socket-dir
      - args:
        - --csi-address=/csi/csi.sock
        - --controllers=provisioner,attacher,resizer,snapshotter
        - --leader-election
        - --http-endpoint=:9890
        - --journal=required
        - --adaptive-concurrency
        env:
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        image: ghcr.io/csi-outrigger/outrigger:v0.1.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /healthz
            port: outrigger-http
          periodSeconds: 10
          timeoutSeconds: 5
        name: outrigger
        ports:
        - containerPort: 9890
          name: outrigger-http
        readinessProbe:
          httpGet:
            path: /readyz
            port: outrigger-http
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 20m
            memory: 80Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            add:
            - DAC_OVERRIDE
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsUser: 0
          seccompProfile:
            type: RuntimeDefault
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /csi
          name: socket-dir
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-cluster-critical
      serviceAccountName: outrigger
      volumes:
      - emptyDir: {}
        name: socket-dir
