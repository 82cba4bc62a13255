{{- range .Values.storageClasses }}
{{- $annotations := deepCopy (.annotations | default dict) }}
{{- if .default }}
{{- $_ := set $annotations "storageclass.kubernetes.io/is-default-class" "true" }}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .name | quote }}
  labels:
    {{- include "outrigger.labels" (list $ .labels) | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
provisioner: {{ $.Values.driver.name | quote }}
{{- with omit . "name" "default" "labels" "annotations" }}
{{ toYaml . }}
{{- end }}
{{- end }}
