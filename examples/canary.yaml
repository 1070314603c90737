# Each new revision of this resource first gets a quarter of the engines and of the new sessions, for half an hour. If it
# has more errors than the old one, or is slower, the old one comes back. See docs/rollouts.md.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {replicas: 4}
  decode: {replicas: 4, parallelism: {tensor: 2}}
  rollout:
    canary: {percent: 25, seconds: 1800}
