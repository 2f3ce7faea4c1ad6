{{- if .Values.catalog }}
{{- if gt (len .Values.catalog) 1000000 }}
{{- fail "catalog is larger than the 1 MB that a ConfigMap holds: leave out the types and zones that no pool uses" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ebbtide.name" . }}-catalog
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ebbtide.labels" . | nindent 4 }}
data:
  catalog.csv: {{ .Values.catalog | quote }}
{{- end }}
