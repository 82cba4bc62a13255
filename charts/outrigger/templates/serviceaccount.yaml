{{- if and .Values.serviceAccount.create (not .Values.embedded) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "outrigger.serviceAccountName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "outrigger.labels" (list . dict) | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
