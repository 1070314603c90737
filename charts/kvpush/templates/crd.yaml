{{- /* A template, not a file in crds/, because Helm never upgrades those. */ -}}
{{ .Files.Get "files/crd.yaml" }}
