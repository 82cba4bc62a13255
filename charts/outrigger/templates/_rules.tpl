{{/*
The rules for a ClusterRole, as items of a list. In a parent chart:

    rules:
      {{- include "outrigger.clusterRules" .Subcharts.outrigger | nindent 2 }}
*/}}
{{- define "outrigger.clusterRules" -}}
{{- $on := include "outrigger.features" . | fromYaml -}}
{{- $v := .Values -}}
{{- $read := list "get" "list" "watch" -}}
{{- $watch := list "list" "watch" -}}
{{- $needs := list
  (list "" "persistentvolumes" (append $read "patch"))
  (list "" "persistentvolumes/status" (list "patch"))
  (list "" "events" (list "create" "patch"))
  (list "storage.k8s.io" "volumeattachments" $watch) -}}
{{- if $v.provisioner.enabled -}}
  {{- $needs = concat $needs (list
    (list "" "persistentvolumes" (list "create" "delete"))
    (list "" "persistentvolumeclaims" (append $read "update"))
    (list "" "events" (list "list"))
    (list "storage.k8s.io" "storageclasses" $watch)) -}}
  {{- /* In a DaemonSet the topology comes from the driver. */ -}}
  {{- if and $v.provisioner.topology (not $on.perNode) -}}
    {{- $needs = concat $needs (list (list "" "nodes" $read) (list "storage.k8s.io" "csinodes" $watch)) -}}
  {{- end -}}
  {{- if $v.provisioner.snapshots -}}
    {{- $needs = concat $needs (list
      (list "snapshot.storage.k8s.io" "volumesnapshots" (list "get" "list" "update"))
      (list "snapshot.storage.k8s.io" "volumesnapshotcontents" (list "get"))) -}}
  {{- end -}}
  {{- if $v.provisioner.crossNamespaceSources -}}
    {{- $needs = append $needs (list "gateway.networking.k8s.io" "referencegrants" (list "list")) -}}
  {{- end -}}
  {{- if $v.provisioner.volumeAttributesClasses -}}
    {{- $needs = append $needs (list "storage.k8s.io" "volumeattributesclasses" (list "get")) -}}
  {{- end -}}
  {{- if $v.provisioner.namespaceTokens -}}
    {{- $needs = append $needs (list "" "namespaces" (list "get")) -}}
  {{- end -}}
{{- end -}}
{{- if $on.attacher -}}
  {{- $needs = concat $needs (list
    (list "storage.k8s.io" "volumeattachments" (append $read "patch"))
    (list "storage.k8s.io" "volumeattachments/status" (list "patch"))
    (list "storage.k8s.io" "csinodes" $read)
    (list "" "nodes" $read)) -}}
{{- end -}}
{{- if $v.recycler.enabled -}}
  {{- $needs = append $needs (list "" "persistentvolumeclaims" (list "get")) -}}
{{- end -}}
{{- if and (include "outrigger.readsSecrets" .) (not $v.rbac.secrets.namespaces) -}}
  {{- $needs = append $needs (list "" "secrets" (list "get")) -}}
{{- end -}}
{{- include "outrigger.foldRules" $needs | trim -}}
{{- with $v.rbac.extraClusterRules }}
{{ toYaml . }}
{{- end -}}
{{- end -}}

{{/* The rules for a Role in the release's namespace, as items of a list. There may be none. */}}
{{- define "outrigger.namespaceRules" -}}
{{- $on := include "outrigger.features" . | fromYaml -}}
{{- $v := .Values -}}
{{- $read := list "get" "list" "watch" -}}
{{- $needs := list -}}
{{- $rules := list -}}
{{- if $on.election -}}
  {{- $needs = append $needs (list "coordination.k8s.io" "leases" (concat $read (list "create" "update"))) -}}
{{- end -}}
{{- if and $on.journal $on.perNode -}}
  {{- /* Each node has its own journal, and RBAC has no wildcard for names. */ -}}
  {{- $needs = append $needs (list "" "configmaps" (list "create" "get" "update")) -}}
{{- else if $on.journal -}}
  {{- /* RBAC cannot limit create by name. */ -}}
  {{- $needs = append $needs (list "" "configmaps" (list "create")) -}}
  {{- $named := "- apiGroups: [\"\"]\n  resources: [configmaps]\n  resourceNames: [%s%s]\n  verbs: [%s]" -}}
  {{- if $v.provisioner.enabled -}}
    {{- $rules = append $rules (printf $named "outrigger-" (lower $v.driver.name) "get, update") -}}
  {{- end -}}
  {{- /* The provisioner reads the attacher's journal, which may be another release's. */ -}}
  {{- $rules = append $rules (printf $named "outrigger.attacher." (lower $v.driver.name) (ternary "get, update" "get" $on.attacher)) -}}
{{- end -}}
{{- if $v.capacity.enabled -}}
  {{- $needs = append $needs (list "storage.k8s.io" "csistoragecapacities" (concat $read (list "create" "update" "delete"))) -}}
  {{- if ge (int $on.ownerLevel) 0 }}{{ $needs = append $needs (list "" "pods" (list "get")) }}{{ end -}}
  {{- if ge (int $on.ownerLevel) 2 }}{{ $needs = append $needs (list "apps" "replicasets" (list "get")) }}{{ end -}}
{{- end -}}
{{- $rules = prepend $rules (include "outrigger.foldRules" $needs | trim) -}}
{{- $rules = append $rules (include "outrigger.rulesIn" (list . .Release.Namespace) | trim) -}}
{{- with $v.rbac.extraNamespaceRules }}{{ $rules = append $rules (toYaml .) }}{{ end -}}
{{- compact $rules | join "\n" -}}
{{- end -}}

{{/* The rules that a value has placed in one namespace. Takes (list $ namespace). */}}
{{- define "outrigger.rulesIn" -}}
{{- $ := first . -}}
{{- $needs := list -}}
{{- if and (include "outrigger.readsSecrets" $) (has (last .) $.Values.rbac.secrets.namespaces) -}}
  {{- $needs = append $needs (list "" "secrets" (list "get")) -}}
{{- end -}}
{{- if and $.Values.recycler.enabled (eq (last .) (include "outrigger.features" $ | fromYaml).recyclerNamespace) -}}
  {{- $manage := list "get" "list" "watch" "create" "delete" -}}
  {{- $needs = concat $needs (list (list "" "pods" $manage) (list "" "persistentvolumeclaims" $manage) (list "" "events" (list "list"))) -}}
{{- end -}}
{{- include "outrigger.foldRules" $needs -}}
{{- end -}}

{{- define "outrigger.readsSecrets" -}}
{{- if and .Values.rbac.secrets.enabled (or .Values.provisioner.enabled (include "outrigger.features" . | fromYaml).attacher) }}true{{ end -}}
{{- end -}}

{{/* Turns a list of (list group resource verbs) into one rule for each resource. */}}
{{- define "outrigger.foldRules" -}}
{{- $verbs := dict -}}
{{- range . -}}
  {{- $key := printf "%s %s" (first .) (index . 1) -}}
  {{- $_ := set $verbs $key (concat (get $verbs $key | default list) (last .)) -}}
{{- end -}}
{{- range $key, $granted := $verbs }}
- apiGroups: [{{ splitList " " $key | first | quote }}]
  resources: [{{ splitList " " $key | last }}]
  verbs: [{{ uniq $granted | sortAlpha | join ", " }}]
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
