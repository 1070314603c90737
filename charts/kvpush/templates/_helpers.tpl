{{- define "kvpush.name" -}}
{{- $prefix := ternary .Release.Name (printf "%s-kvpush" .Release.Name) (contains "kvpush" .Release.Name) -}}
{{ printf "%s-operator" ($prefix | trunc 54 | trimSuffix "-") }}
{{- end }}

{{- /* For cluster-wide objects: releases in two namespaces may have one name. */ -}}
{{- define "kvpush.clusterName" -}}
{{ include "kvpush.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "kvpush.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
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

{{- /* A role and its binding to the operator. With no namespace, both are cluster-wide. */ -}}
{{- define "kvpush.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "kvpush.labels" .root | nindent 4 }}
rules: {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "kvpush.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "kvpush.name" .root }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}
