{{- if .Values.csiDriver.create }}
{{- $spec := pick .Values.csiDriver "fsGroupPolicy" "seLinuxMount" "podInfoOnMount" }}
{{- $derived := dict "attachRequired" (include "outrigger.features" . | fromYaml).attacher "storageCapacity" .Values.capacity.enabled }}
{{- range $field, $default := $derived }}
{{- $given := get $.Values.csiDriver $field }}
{{- $_ := set $spec $field (ternary $given $default (kindIs "bool" $given)) }}
{{- end }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driver.name | quote }}
  labels:
    {{- include "outrigger.labels" (list . dict) | nindent 4 }}
spec:
  {{- mergeOverwrite $spec (.Values.csiDriver.spec | default dict) | toYaml | nindent 2 }}
{{- end }}
