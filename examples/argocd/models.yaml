# A folder of DisaggregatedInference resources.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: models
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/models.git
    targetRevision: main
    path: models
  destination: {server: https://kubernetes.default.svc, namespace: models}
  syncPolicy:
    # Without allowEmpty, removing the last model from Git would leave it running.
    automated: {prune: true, selfHeal: true, allowEmpty: true}
    # The CRD comes from the other Application, which may sync later.
    syncOptions: [CreateNamespace=true, SkipDryRunOnMissingResource=true]
    retry: {limit: 10}
