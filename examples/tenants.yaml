# One model for three teams. Make the Secret first, with an entry for each: see docs/tenants.md.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-32B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  router:
    tenantKeysSecretRef: {name: qwen-tenants}
    tenants:
      - {name: search, weight: 6}
      - {name: support, weight: 3}
      - {name: batch, tokensPerMinute: 500000, maxConcurrentRequests: 32}
