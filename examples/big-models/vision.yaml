# One p5en.48xlarge. Both legs of a request carry its images, so the flags for them belong in engine.args.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-vl
spec:
  model: {uri: hf://Qwen/Qwen2.5-VL-72B-Instruct}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=65536, --limit-mm-per-prompt.image=8, --limit-mm-per-prompt.video=0]
  prefill:
    replicas: 2
    parallelism: {tensor: 2}
    resources: {requests: {ephemeral-storage: 160Gi}}
  decode:
    replicas: 1
    parallelism: {tensor: 4}
    resources: {requests: {ephemeral-storage: 160Gi}}
