# One p5en.48xlarge. The model fits one H200, so prefill needs no parallelism. Decode shares the experts among four GPUs,
# which leaves each more room for KV.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: gpt-oss
spec:
  model: {uri: hf://openai/gpt-oss-120b}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {replicas: 4}
  decode: {replicas: 1, parallelism: {data: 4, expert: true}}
