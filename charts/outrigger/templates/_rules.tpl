{{/*
The rules for a ClusterRole, as items of a list. In a parent chart:

    rules:
      {{- include "outrigger.clusterRules" .Subcharts.outrigger | nindent 2 }}
*/}}
{{- define "outrigger.clusterRules" -}}
{{- include "outrigger.rulesIn" (list . "") | trim -}}
{{- with .Values.rbac.extraClusterRules }}
{{ toYaml . }}
{{- end -}}
{{- end -}}

{{/* The rules for a Role in the release's namespace, as items of a list. There may be none. */}}
{{- define "outrigger.namespaceRules" -}}
{{- $rules := list (include "outrigger.rulesIn" (list . .Release.Namespace) | trim) -}}
{{- with .Values.rbac.extraNamespaceRules }}{{ $rules = append $rules (toYaml .) }}{{ end -}}
{{- compact $rules | join "\n" -}}
{{- end -}}

{{/* The enabled roles' rules for one namespace, or for the cluster if that is "". Takes (list $ namespace). */}}
{{- define "outrigger.rulesIn" -}}
{{- $ := first . -}}
{{- $namespace := last . -}}
{{- $on := include "outrigger.features" $ | fromYaml -}}
{{- $verbs := dict -}}
{{- range $role := include "outrigger.roleTable" $ | fromYamlArray -}}
  {{- if has $role.name $on.granted -}}
    {{- $places := dict
      "cluster" (list "")
      "own" (list $.Release.Namespace)
      "leases" (list $.Release.Namespace)
      "work" (list ((get $.Values $role.name | default dict).namespace | default $.Release.Namespace))
      "secrets" ($.Values.rbac.secrets.namespaces | default (list "")) -}}
    {{- range $role.rules -}}
      {{- if and (has $namespace (get $places .in)) (not (include "outrigger.unmet" (list $ $on .when))) -}}
        {{- /* Each node has its own journal, and RBAC has no wildcard for names. */ -}}
        {{- $name := ternary "" (replace "driver-name" (lower $.Values.driver.name) .name) $on.perNode -}}
        {{- $key := printf "%s %s %s" .group .resource $name -}}
        {{- $_ := set $verbs $key (concat (get $verbs $key | default list) .verbs) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $key, $granted := $verbs }}
{{- $parts := splitList " " $key }}
- apiGroups: [{{ first $parts | quote }}]
  resources: [{{ index $parts 1 }}]
  {{- with last $parts }}
  resourceNames: [{{ . }}]
  {{- end }}
  verbs: [{{ uniq $granted | sortAlpha | join ", " }}]
{{- end -}}
{{- end -}}

{{/* The conditions that do not hold. Each is a feature's name or a value's path. Takes (list $ features conditions). */}}
{{- define "outrigger.unmet" -}}
{{- $ := first . -}}
{{- $on := index . 1 -}}
{{- range $condition := last . -}}
  {{- $value := ternary $.Values $on (contains "." $condition) -}}
  {{- range splitList "." $condition -}}
    {{- if not (hasKey $value .) }}{{ fail (printf "something depends on %s, which the chart does not have" $condition) }}{{ end -}}
    {{- $value = get $value . -}}
  {{- end -}}
  {{- if not $value }}{{ $condition }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* A Role or ClusterRole and its binding. Takes a dict of root, name, rules and, for a Role, namespace. */}}
{{- define "outrigger.role" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) -}}
{{- $metadata := dict "name" .name "labels" (include "outrigger.labels" (list .root dict) | fromYaml) -}}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "outrigger.serviceAccountName" .root | quote }}
    namespace: {{ quote .root.Release.Namespace }}
{{- end -}}
