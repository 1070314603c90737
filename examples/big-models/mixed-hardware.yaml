# H100s for prefill, which needs compute, and H200s for decode, which needs memory. Both kinds must be in one zone.
# NIXL accepts their unequal numbers of EFAs with a warning. Check the result with `kvpush verify`.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: mixed
spec:
  model: {uri: hf://Qwen/Qwen3-32B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  hardware: {profile: p5en}
  prefill: {replicas: 4, parallelism: {tensor: 2}, hardware: {profile: p5}}
  decode: {replicas: 4, parallelism: {tensor: 2}}
