# The chart's defaults, for `kubectl apply -k deploy`. Set your image below, or in an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../crds, namespace.yaml, operator.yaml]
configurations: [image-in-env.yaml]
images:
  - name: localhost/kvpush
    newName: localhost/kvpush
