# One p5en.48xlarge. Each prefill engine keeps 300 GiB of KV in memory, for prompts that its GPUs have evicted.
# That would be added to its pod's share of the node, 448 GiB. The limit makes room within the share, so all three fit.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: offload
spec:
  model: {uri: hf://Qwen/Qwen3-32B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill:
    replicas: 2
    parallelism: {tensor: 2}
    kvOffload: {cpu: 300Gi}
    resources: {limits: {memory: 448Gi}}
  decode: {replicas: 1, parallelism: {tensor: 4}}
