{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "outrigger.metadata" (list . "" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- .Values.podMonitor.podLabels | default (include "outrigger.selectorLabels" . | fromYaml) | toYaml | nindent 6 }}
  podMetricsEndpoints:
    - port: outrigger-http
      path: /metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
{{- end }}
