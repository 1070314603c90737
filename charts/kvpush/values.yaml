# The kvpush image: the operator, the routers and the connector all come from it.
# None is published. Build the repository's Dockerfile, and push it to a registry of your own.
image:
  repository: localhost/kvpush
  # Empty means the chart's appVersion.
  tag: ""

# debug, info, warning or error.
logLevel: info

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}
