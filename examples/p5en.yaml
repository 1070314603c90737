# Two prefill engines and one decode engine. They fit one p5en.48xlarge, with 8 GPUs and 16 EFAs, and spread if they can.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-32B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {replicas: 2, parallelism: {tensor: 2}}
  decode: {replicas: 1, parallelism: {tensor: 4}}
