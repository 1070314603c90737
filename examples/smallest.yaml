# One prefill engine and one decode engine, on one GPU and two EFAs each, of a p5en.48xlarge.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-8B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
