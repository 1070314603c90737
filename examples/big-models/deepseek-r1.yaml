# Two p5en.48xlarge nodes, one for each engine, so that the experts' traffic stays on NVLink. Each decode GPU is an
# endpoint. Each pod downloads about 690 GB. Add model.cacheClaimName to keep one copy, or see local-nvme.yaml.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: deepseek
spec:
  model: {uri: hf://deepseek-ai/DeepSeek-R1}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=131072]
  prefill:
    parallelism: {tensor: 8, expert: true}
    resources: {requests: {ephemeral-storage: 700Gi}}
  decode:
    parallelism: {data: 8, expert: true}
    args: [--max-num-batched-tokens=2048]  # each GPU gathers all eight endpoints' tokens, and that takes room from KV
    resources: {requests: {ephemeral-storage: 700Gi}}
