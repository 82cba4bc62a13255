{{- if (include "outrigger.features" . | fromYaml).recyclerTemplate }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "outrigger.metadata" (list . (include "outrigger.recyclerSuffix" .) dict) | nindent 2 }}
data:
  pod.yaml: |
    {{- merge (deepCopy .Values.recycler.podTemplate) (dict "apiVersion" "v1" "kind" "Pod") | toYaml | nindent 4 }}
{{- end }}
