{{- define "kvpush.name" -}}
{{- $prefix := ternary .Release.Name (printf "%s-kvpush" .Release.Name) (contains "kvpush" .Release.Name) -}}
{{ printf "%s-operator" ($prefix | trunc 54 | trimSuffix "-") }}
{{- end }}

{{- define "kvpush.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kvpush.selector" -}}
app.kubernetes.io/name: kvpush
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvpush.labels" -}}
{{ include "kvpush.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
