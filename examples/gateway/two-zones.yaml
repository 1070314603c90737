# One model in two zones, behind one Service. A zone that cannot serve drops out of it. See docs/gateway.md.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-a
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  placement: {zone: us-west-2a}
  router:
    podTemplate:
      metadata: {labels: {model: qwen}}
      spec:
        containers: [{name: router, readinessProbe: {httpGet: {path: /ready}}}]
---
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-b
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  placement: {zone: us-west-2b}
  router:
    podTemplate:
      metadata: {labels: {model: qwen}}
      spec:
        containers: [{name: router, readinessProbe: {httpGet: {path: /ready}}}]
---
apiVersion: v1
kind: Service
metadata:
  name: qwen
spec:
  selector: {model: qwen, kvpush.io/role: router}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs: [{name: your-gateway}]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      timeouts: {request: 0s}  # none, since an answer can take minutes
      backendRefs: [{name: qwen, port: 8000}]
