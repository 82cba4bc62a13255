{{/*
The sidecar's container, as one item of a list. In a parent chart:

      containers:
        {{- include "outrigger.container" .Subcharts.outrigger | nindent 8 }}
*/}}
{{- define "outrigger.container" -}}
{{- $on := include "outrigger.features" . | fromYaml -}}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- $fields := list (list "POD_NAMESPACE" "metadata.namespace") -}}
{{- if $on.perNode -}}
  {{- $fields = append $fields (list "NODE_NAME" "spec.nodeName") -}}
{{- end -}}
{{- if .Values.capacity.enabled -}}
  {{- $fields = concat $fields (list (list "NAMESPACE" "metadata.namespace") (list "POD_NAME" "metadata.name")) -}}
{{- end -}}
{{- $env := list -}}
{{- range $fields }}{{ $env = append $env (include "outrigger.fieldEnv" . | fromYaml) }}{{ end -}}
- name: outrigger
  image: {{ list $image .Values.image.digest | compact | join "@" | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args:
    {{- include "outrigger.args" . | trim | nindent 4 }}
  env:
    {{- include "outrigger.env" (list $env .Values.extraEnv) | nindent 4 }}
  {{- if .Values.http.enabled }}
  ports:
    - name: outrigger-http
      containerPort: {{ .Values.http.port }}
  {{- range $probe := list "livenessProbe" "readinessProbe" }}
  {{- with get $.Values $probe }}
  {{ $probe }}:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- with .Values.resources }}
  resources:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  securityContext:
    {{- include "outrigger.securityContext" . | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    - {{ include "outrigger.socketMount" . | indent 6 | trim }}
    {{- if $on.recyclerTemplate }}
    - name: outrigger-recycler
      mountPath: /etc/outrigger/recycler
      readOnly: true
    {{- end }}
    {{- with .Values.extraVolumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{/* The volumes that the container mounts, as items of a list: the socket's folder and the recycler's pod template. */}}
{{- define "outrigger.volumes" -}}
- name: {{ .Values.socket.volumeName | quote }}
  {{- .Values.socket.volume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- if (include "outrigger.features" . | fromYaml).recyclerTemplate }}
- name: outrigger-recycler
  configMap:
    name: {{ include "outrigger.recyclerConfigMap" . | quote }}
{{- end }}
{{- end -}}

{{/* The fields that have the kubelet restart the driver's container when it hangs. There are none unless liveness.enabled is set. */}}
{{- define "outrigger.driverProbe" -}}
{{- if (.Values.liveness).enabled -}}
livenessProbe:
  httpGet: {path: /healthz, port: {{ .Values.liveness.port }}}
  initialDelaySeconds: 10
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 5
{{- end -}}
{{- end -}}

{{/* The name follows the content, so that a new template restarts the pods, those of a parent chart too. */}}
{{- define "outrigger.recyclerSuffix" -}}
-recycler-{{ toYaml .Values.recycler.podTemplate | sha256sum | trunc 8 }}
{{- end -}}

{{- define "outrigger.recyclerConfigMap" -}}
{{- include "outrigger.fullname" . }}{{ include "outrigger.recyclerSuffix" . -}}
{{- end -}}

{{- define "outrigger.args" -}}
{{- $on := include "outrigger.features" . | fromYaml -}}
{{- $v := .Values -}}
- {{ printf "--csi-address=%s" $v.socket.path | quote }}
- --controllers={{ join "," $on.roles }}
{{- if $on.elected }}
- --leader-election
{{- end }}
{{- if $on.perNode }}
- --node-deployment
{{- end }}
{{- if $v.http.enabled }}
- --http-endpoint=:{{ $v.http.port }}
{{- end }}
{{- if or $on.journal (not $on.journaled) }}
- --journal={{ $v.journal.mode }}
{{- end }}
{{- if $v.adaptiveConcurrency }}
- --adaptive-concurrency
{{- end }}
{{- if $v.provisioner.enabled }}
{{- if not $v.provisioner.dynamic }}
- --enable-dynamic-provisioning=false
{{- end }}
{{- if not $v.provisioner.topology }}
- --feature-gates=Topology=false
{{- end }}
{{- if not $v.provisioner.snapshots }}
- --snapshot-orphan-sweep-interval=0
{{- end }}
{{- if $v.provisioner.crossNamespaceSources }}
- --feature-gates=CrossNamespaceVolumeDataSource=true
{{- end }}
{{- if $v.provisioner.extraCreateMetadata }}
{{- /* Without the prefix it would set the snapshotter too. */}}
- --{{ if has "snapshotter" $on.roles }}provisioner-{{ end }}extra-create-metadata
{{- end }}
{{- include "outrigger.flagsIfSet" (dict "default-fstype" $v.provisioner.defaultFsType "provisioner-timeout" $v.provisioner.timeout) }}
{{- end }}
{{- if $on.attacher }}
{{- include "outrigger.flagsIfSet" (dict "attacher-timeout" $v.attacher.timeout) }}
{{- end }}
{{- if has "resizer" $on.roles }}
{{- include "outrigger.flagsIfSet" (dict "resizer-timeout" $v.resizer.timeout "extra-modify-metadata" $v.resizer.extraModifyMetadata) }}
{{- end }}
{{- if has "snapshotter" $on.roles }}
{{- if not $v.snapshotter.groups }}
- --feature-gates=CSIVolumeGroupSnapshot=false
{{- end }}
{{- include "outrigger.flagsIfSet" (dict "snapshotter-timeout" $v.snapshotter.timeout "snapshotter-extra-create-metadata" $v.snapshotter.extraCreateMetadata) }}
{{- end }}
{{- if ($v.liveness).enabled }}
- --liveness-endpoint=:{{ $v.liveness.port }}
- --probe-timeout={{ $v.liveness.timeout }}
{{- end }}
{{- if has "auditor" $on.roles }}
{{- include "outrigger.flagsIfSet" (dict "audit-interval" $v.auditor.interval) }}
{{- end }}
{{- if has "healthmonitor" $on.granted }}
{{- include "outrigger.flagsIfSet" (dict "list-volumes-interval" ($v.healthmonitor).interval "monitor-interval" ($v.healthmonitor).interval) }}
{{- end }}
{{- if $v.capacity.enabled }}
- --enable-capacity
- --capacity-ownerref-level={{ $on.ownerLevel }}
{{- end }}
{{- if $v.recycler.enabled }}
{{- include "outrigger.flagsIfSet" (dict "recycler-namespace" $v.recycler.namespace "recycler-image" $v.recycler.image "recycler-timeout" $v.recycler.timeout "recycler-timeout-per-gib" $v.recycler.timeoutPerGiB) }}
{{- end }}
{{- if $on.recyclerTemplate }}
- --recycler-pod-template=/etc/outrigger/recycler/pod.yaml
{{- end }}
{{- include "outrigger.flagsIfSet" (dict "v" (int $v.log.level) "logging-format" (ternary "json" "" (eq $v.log.format "json"))) }}
{{- range $v.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{- define "outrigger.flagsIfSet" -}}
{{- range $flag, $value := . }}
{{- if $value }}
- {{ printf "--%s=%v" $flag $value | quote }}
{{- end }}
{{- end }}
{{- end -}}
