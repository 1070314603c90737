# Four p5en.48xlarge nodes: one for each prefill engine, and two for the decode engine. Every GPU is an endpoint.
# Each pod downloads about 690 GB. Add model.cacheClaimName to keep one copy, or see local-nvme.yaml.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: deepseek
spec:
  model: {uri: hf://deepseek-ai/DeepSeek-R1}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {replicas: 2, parallelism: {data: 8, expert: true}}
  decode: {replicas: 1, parallelism: {data: 16, expert: true}}
