# Two p5en.48xlarge nodes, reading the weights from a claim named models that both can mount, such as FSx for Lustre.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: llama
spec:
  model:
    uri: pvc://models/Llama-3.3-70B-Instruct
    revision: "1"  # change it whenever the files do
    servedNames: [meta-llama/Llama-3.3-70B-Instruct]
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=32768]
  prefill: {replicas: 4, parallelism: {tensor: 2}}
  decode: {replicas: 2, parallelism: {tensor: 4}}
