{{- if not .Values.embedded }}
{{- $deployment := eq .Values.mode "Deployment" }}
{{- $strategy := .Values.updateStrategy | default dict }}
{{- if ne ($strategy.type | default "RollingUpdate") "RollingUpdate" }}
{{- $strategy = omit $strategy "rollingUpdate" }}
{{- end }}
{{- $spec := include "outrigger.podSpec" . | fromYaml }}
{{- with $spec.Error }}{{ fail . }}{{ end }}
apiVersion: apps/v1
kind: {{ .Values.mode }}
metadata:
  {{- include "outrigger.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if $deployment }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{ ternary "strategy" "updateStrategy" $deployment }}:
    {{- toYaml $strategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "outrigger.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outrigger.labels" (list . .Values.podLabels) | nindent 8 }}
      annotations:
        {{- merge dict (.Values.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" "outrigger") | toYaml | nindent 8 }}
    spec:
      {{- mergeOverwrite $spec (.Values.podSpec | default dict) | toYaml | nindent 6 }}
{{- end }}
