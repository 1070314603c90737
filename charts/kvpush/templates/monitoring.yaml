{{- $name := include "kvpush.name" . }}
{{- $labels := include "kvpush.labels" . | fromYaml }}
{{- with .Values.monitoring.podMonitors }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvpush.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .interval }}
      honorLabels: true  # a resource's series have that resource's namespace
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-serving
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" $.Values.watchNamespaces) (empty $.Values.watchNamespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: kvpush.io/role, operator: Exists}
  podMetricsEndpoints:
    {{- $interval := .interval }}
    {{- /* A data-parallel pod has a port for each of its endpoints. */}}
    {{- range list "http" "http-1" "http-2" "http-3" "http-4" "http-5" "http-6" "http-7" }}
    - port: {{ . }}
      interval: {{ $interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_kvpush_io_instance], targetLabel: resource}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_kvpush_io_role], targetLabel: role}
        # A router shows its tenants' series only to whoever can read this annotation on its pod.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_annotation_kvpush_io_metrics_token], regex: (.+), targetLabel: __param_token}
      metricRelabelings:
        # kvpush_router_engines has a role of its own, which Prometheus moves aside to make room for the pod's.
        - {action: replace, sourceLabels: [exported_role], regex: (.+), targetLabel: role}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
data:
  kvpush.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
