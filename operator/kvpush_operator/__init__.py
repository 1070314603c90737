"""The operator: `api` defines the resource, `planning` decides, `manifests` builds, and `runtime` does the I/O."""
