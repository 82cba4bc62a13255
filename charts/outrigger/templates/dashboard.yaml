{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "outrigger.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  outrigger.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
