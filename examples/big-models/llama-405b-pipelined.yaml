# Three p5en.48xlarge nodes. Prefill is a pipeline over two, which passes only activations between them.
# In FP8 the weights take about 490 GB, so decode fits one node. The model is gated: see ../llama-70b/hub.yaml.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: llama-405b-fp8
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-405B-Instruct-FP8
    tokenSecretRef: {name: huggingface, key: token}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--allow-deprecated-quantization]  # this checkpoint is fbgemm_fp8
  prefill:
    parallelism: {tensor: 8, pipeline: 2}
    resources: {requests: {ephemeral-storage: 500Gi}}
  decode:
    parallelism: {tensor: 8}
    resources: {requests: {ephemeral-storage: 500Gi}}
