# Four p5en.48xlarge nodes, two for each engine. The weights take 810 GB, which would leave one node little room for KV.
# Both roles have the same tensor size, because the model has eight KV heads: vLLM cannot push from 8 ranks to 16.
# The model is gated. See ../llama-70b/hub.yaml for the Secret.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: llama-405b
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-405B-Instruct
    tokenSecretRef: {name: huggingface, key: token}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=65536]
  prefill:
    parallelism: {tensor: 16}
    resources: {requests: {ephemeral-storage: 800Gi}}
  decode:
    parallelism: {tensor: 16}
    resources: {requests: {ephemeral-storage: 800Gi}}
