{{- /* A template, not a file in crds/, because Helm never upgrades those. */ -}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" }}
---
{{ .Files.Get "files/role-crd.yaml" }}
{{- end }}
