# Two resources that serve one model name, and a Gateway API route that sends a tenth of the requests to the second.
# Not run. With the AWS Load Balancer Controller's Gateway, two things differ:
# - It ignores a route's timeouts. Raise idle_timeout.timeout_seconds in the Gateway's LoadBalancerConfiguration.
# - Its default target type needs a NodePort, which the Services here have. With a TargetGroupConfiguration that sets
#   targetType: ip, they can be of the default type.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {replicas: 2}
  decode: {replicas: 2, parallelism: {tensor: 2}}
  router: {service: {type: NodePort}}
---
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-canary
spec:
  model: {uri: hf://Qwen/Qwen3-32B-FP8, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  router: {service: {type: NodePort}}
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
      backendRefs:
        - {name: qwen, port: 8000, weight: 90}
        - {name: qwen-canary, port: 8000, weight: 10}
