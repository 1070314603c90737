# A folder of DisaggregatedInference resources. Flux itself has not been run.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: models
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: platform}
  path: ./models
  targetNamespace: models
  prune: true
  wait: true
  timeout: 1h  # engines load one after another
  # Needed only for models that you suspend or scale to zero. Flux's own check waits for Ready, which they never are.
  healthCheckExprs:
    - apiVersion: kvpush.io/v1alpha1
      kind: DisaggregatedInference
      # The CRD gives a new resource a status, which has no conditions yet.
      inProgress: >-
        !has(status.conditions) || status.observedGeneration != metadata.generation ||
        status.conditions.exists(c, c.type == 'Reconciling')
      failed: has(status.conditions) && status.conditions.exists(c, c.type == 'Stalled')
      current: >-
        has(status.conditions) &&
        status.conditions.exists(c, c.type == 'Ready' && (c.status == 'True' || c.reason in ['Suspended', 'ScaledToZero']))
