{{/* Templates for this chart's own use. A parent chart includes those of _container.tpl and _rules.tpl. */}}

{{/* Cut at 52 characters, so that a DaemonSet's or a ReplicaSet's suffix still fits in a label. */}}
{{- define "outrigger.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-outrigger" .Release.Name) (contains "outrigger" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{/* The name of an object outside the release's namespace. Releases in two namespaces may share a name. */}}
{{- define "outrigger.globalName" -}}
{{- include "outrigger.fullname" . }}.{{ .Release.Namespace -}}
{{- end -}}

{{- define "outrigger.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (include "outrigger.fullname" .) -}}
{{- end -}}

{{- define "outrigger.selectorLabels" -}}
app.kubernetes.io/name: outrigger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes (list $ labels). Merging keeps a key from appearing twice, and the selector from being overridden. */}}
{{- define "outrigger.labels" -}}
{{- $ := first . -}}
{{- $own := dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service -}}
{{- merge (include "outrigger.selectorLabels" $ | fromYaml) (last . | default dict) $.Values.commonLabels $own | toYaml -}}
{{- end -}}

{{/* The metadata of an object in the release's namespace. Takes (list $ nameSuffix labels). */}}
{{- define "outrigger.metadata" -}}
{{- $ := first . -}}
name: {{ print (include "outrigger.fullname" $) (index . 1) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "outrigger.labels" (list $ (last .)) | nindent 2 }}
{{- end -}}

{{/* What follows from the values, as YAML. Flags and rules both read it, so that they cannot disagree. */}}
{{- define "outrigger.features" -}}
{{- $perNode := eq .Values.mode "DaemonSet" -}}
{{- $roles := list -}}
{{- $journals := false -}}
{{- range include "outrigger.roleTable" . | fromYamlArray -}}
  {{- if and (get $.Values .name | default dict).enabled (or .onNode (not $perNode)) -}}
    {{- $roles = append $roles .name -}}
    {{- $journals = or $journals .journal -}}
  {{- end -}}
{{- end -}}
{{- /* The sidecar itself starts a role that runs with another, so that one needs only its rules. */ -}}
{{- $granted := $roles -}}
{{- range include "outrigger.roleTable" . | fromYamlArray -}}
  {{- if has .runsWith $roles }}{{ $granted = append $granted .name }}{{ end -}}
{{- end -}}
{{- $ownerLevel := ternary (ternary 1 2 $perNode) .Values.capacity.ownerLevel (kindIs "invalid" .Values.capacity.ownerLevel) -}}
roles: {{ toJson $roles }}
granted: {{ toJson $granted }}
attacher: {{ has "attacher" $roles }}
auditor: {{ has "auditor" $roles }}
healthmonitor: {{ has "healthmonitor" $granted }}
journal: {{ and $journals (ne .Values.journal.mode "off") }}
perNode: {{ $perNode }}
notOnNode: {{ not $perNode }}
driverPublishes: true
driverModifies: true
elected: {{ and .Values.leaderElection.enabled (not $perNode) }}
journaled: {{ ne .Values.journal.mode "off" }}
ownerLevel: {{ $ownerLevel }}
capacityReadsPod: {{ ge (int $ownerLevel) 0 }}
capacityReadsReplicaSet: {{ ge (int $ownerLevel) 2 }}
recyclerTemplate: {{ and .Values.recycler.enabled (not (empty .Values.recycler.podTemplate)) }}
{{- end -}}

{{/* The variables that the sidecar or the driver gets. Takes (list defaults overrides). */}}
{{- define "outrigger.env" -}}
{{- $overridden := dict -}}
{{- range last . }}{{ $_ := set $overridden .name true }}{{ end -}}
{{- $env := list -}}
{{- range first . }}{{ if not (hasKey $overridden .name) }}{{ $env = append $env . }}{{ end }}{{ end -}}
{{- concat $env (last . | default list) | toYaml -}}
{{- end -}}

{{/* A variable from the downward API. Takes (list name fieldPath). */}}
{{- define "outrigger.fieldEnv" -}}
name: {{ first . }}
valueFrom: {fieldRef: {fieldPath: {{ last . }}}}
{{- end -}}

{{- define "outrigger.socketMount" -}}
name: {{ .Values.socket.volumeName | quote }}
mountPath: {{ dir .Values.socket.path | quote }}
{{- end -}}

{{/*
Opening a Unix socket takes write permission, and a socket is usually writable
by its owner alone, whatever fsGroup says. So the sidecar runs as the driver's
user. When only the driver's image knows that user, root with DAC_OVERRIDE is
the one identity that is sure to work.
*/}}
{{- define "outrigger.securityContext" -}}
{{- $context := deepCopy (.Values.securityContext | default dict) -}}
{{- range list (.Values.driver.container).securityContext .Values.driver.securityContext .Values.podSecurityContext -}}
  {{- if and (hasKey (. | default dict) "runAsUser") (not (hasKey $context "runAsUser")) -}}
    {{- $_ := set $context "runAsUser" .runAsUser -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $context "runAsUser" -}}
  {{- if not (hasKey $context "runAsNonRoot") -}}
    {{- $_ := set $context "runAsNonRoot" (ne (int64 $context.runAsUser) 0) -}}
  {{- end -}}
{{- else if not (or $context.runAsNonRoot (.Values.podSecurityContext).runAsNonRoot) -}}
  {{- $_ := set $context "runAsUser" 0 -}}
  {{- $context = merge $context (dict "capabilities" (dict "add" (list "DAC_OVERRIDE"))) -}}
{{- end -}}
{{- toYaml $context -}}
{{- end -}}
