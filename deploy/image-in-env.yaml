# The operator gives its own image to routers and engines, and learns it from a variable.
images:
  - {kind: Deployment, path: "spec/template/spec/containers[]/env[]/value"}
