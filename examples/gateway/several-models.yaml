# Two models on one host name. A client's base URL is https://llm.example.com/qwen/v1 or …/gpt-oss/v1. See docs/gateway.md.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
---
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: gpt-oss
spec:
  model: {uri: hf://openai/gpt-oss-20b, servedNames: [gpt-oss]}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: models
spec:
  parentRefs: [{name: your-gateway}]
  hostnames: [llm.example.com]
  rules:
    - matches: [{path: {type: PathPrefix, value: /qwen/v1}}]
      filters: [{type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /v1}}}]
      timeouts: {request: 0s}  # none, since an answer can take minutes
      backendRefs: [{name: qwen, port: 8000}]
    - matches: [{path: {type: PathPrefix, value: /gpt-oss/v1}}]
      filters: [{type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /v1}}}]
      timeouts: {request: 0s}  # none, since an answer can take minutes
      backendRefs: [{name: gpt-oss, port: 8000}]
    # With these, one base URL serves both. Something must copy the body's model into the header.
    - matches: [{path: {type: PathPrefix, value: /v1}, headers: [{name: X-Gateway-Model-Name, value: qwen}]}]
      timeouts: {request: 0s}
      backendRefs: [{name: qwen, port: 8000}]
    - matches: [{path: {type: PathPrefix, value: /v1}, headers: [{name: X-Gateway-Model-Name, value: gpt-oss}]}]
      timeouts: {request: 0s}
      backendRefs: [{name: gpt-oss, port: 8000}]
