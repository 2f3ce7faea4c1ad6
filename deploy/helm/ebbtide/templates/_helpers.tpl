{{- define "ebbtide.name" -}}
{{- contains "ebbtide" .Release.Name | ternary .Release.Name (printf "%s-ebbtide" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "ebbtide.selector" -}}
app.kubernetes.io/name: ebbtide
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "ebbtide.labels" -}}
{{ include "ebbtide.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "ebbtide.clusterMetadata" -}}
name: {{ include "ebbtide.name" . }}
labels:
  {{- include "ebbtide.labels" . | nindent 2 }}
{{- end -}}

{{- define "ebbtide.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
{{ include "ebbtide.clusterMetadata" . }}
{{- end -}}

{{/* A scalar as text. toString would write a large number with an exponent. */}}
{{- define "ebbtide.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end -}}
