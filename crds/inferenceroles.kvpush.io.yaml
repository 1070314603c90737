# Generated from operator/kvpush_operator/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceroles.kvpush.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: kvpush.io
  scope: Namespaced
  names:
    kind: InferenceRole
    plural: inferenceroles
    singular: inferencerole
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Current
      type: integer
      jsonPath: .status.replicas
    - name: Ready
      type: integer
      jsonPath: .status.ready
    schema:
      openAPIV3Schema:
        type: object
        description: The number of engines in one role of a DisaggregatedInference. The operator makes these.
        required:
        - spec
        properties:
          spec:
            properties:
              replicas:
                description: How many engines the role should have. It holds until someone sets it again, or edits the role's
                  replicas.
                maximum: 256
                minimum: 0
                type: integer
            required:
            - replicas
            type: object
            description: What `kubectl scale`, an HPA or KEDA asks for.
          status:
            properties:
              replicas:
                default: 0
                description: Engines that run or are starting, of any revision.
                type: integer
              ready:
                default: 0
                description: Those of them that can serve.
                type: integer
              selector:
                type: string
                description: Selects one pod of each engine, since an HPA takes the number of pods for that of replicas.
            type: object
            description: What is running.
