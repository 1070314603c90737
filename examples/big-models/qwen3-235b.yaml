# Two p5en.48xlarge nodes. The model has four KV heads, so a tensor size above 4 would only copy its cache.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-235b
spec:
  model: {uri: hf://Qwen/Qwen3-235B-A22B-Instruct-2507-FP8}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=131072]
  prefill:
    replicas: 2
    parallelism: {tensor: 4, expert: true}
    resources: {requests: {ephemeral-storage: 250Gi}}
  decode:
    replicas: 1
    parallelism: {tensor: 2, data: 4, expert: true}
    resources: {requests: {ephemeral-storage: 250Gi}}
