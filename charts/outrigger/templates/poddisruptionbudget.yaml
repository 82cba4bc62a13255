{{- if and .Values.podDisruptionBudget.enabled (not .Values.embedded) (eq .Values.mode "Deployment") (gt (int .Values.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "outrigger.metadata" (list . "" dict) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  {{- /* A backend outage makes every replica unready, and must not block a drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "outrigger.selectorLabels" . | nindent 6 }}
{{- end }}
