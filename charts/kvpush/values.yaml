# The kvpush image: the operator, the routers and the connector all come from it.
# None is published. `make image REGISTRY=...` builds it into a registry of your own.
image:
  repository: localhost/kvpush
  # Empty means the chart's appVersion. Give each build a new tag: running engines keep the one that they began with.
  tag: ""
  # If set, such as sha256:abc..., it pins the image.
  digest: ""

# Secrets that can pull that image, as [{name: ...}]. Router and engine pods are given them too, so each must also
# exist in every namespace that has a resource.
imagePullSecrets: []

# The namespaces to serve. Empty means all. With a list, its only cluster-wide rights are to read Nodes and Leases.
watchNamespaces: []

# One replica leads, and the others stand by.
replicas: 2

# debug, info, warning or error.
logLevel: info

crd:
  # Install and upgrade the CRD. Uninstalling never removes it. Turn it off for a second release in one cluster.
  install: true

rbac:
  # Let Kubernetes' built-in view, edit and admin roles cover DisaggregatedInference and InferenceRole.
  aggregate: true

# The operator's pods.
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}
# `make image` builds for amd64, as the GPU nodes need.
nodeSelector: {kubernetes.io/arch: amd64}
tolerations: []
# Empty means that replicas prefer different nodes.
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
podLabels: {}
podAnnotations: {}

monitoring:
  # For the operator, and for every router and engine that it serves. Needs the Prometheus Operator.
  # Engines admit Prometheus only if it is in their resource's networkPolicy.metricsFrom.
  podMonitors:
    enabled: false
    interval: 15s
    # What your Prometheus selects, such as {release: kube-prometheus-stack}.
    labels: {}
  # A PrometheusRule.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
