# The chart, from your own copy of this repository.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kvpush
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/kvpush.git
    targetRevision: main
    path: charts/kvpush
    helm:
      valuesObject:
        image: {repository: 123456789012.dkr.ecr.us-west-2.amazonaws.com/kvpush}
  destination: {server: https://kubernetes.default.svc, namespace: kvpush-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
