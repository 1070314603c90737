# Two p5en.48xlarge nodes. The model is gated: accept its licence on the hub, then run
#   kubectl create secret generic huggingface --from-literal=token=hf_...
# Each engine downloads 140 GB to its node's disk. Add model.cacheClaimName to keep one copy.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: llama
spec:
  model:
    uri: hf://meta-llama/Llama-3.3-70B-Instruct
    tokenSecretRef: {name: huggingface, key: token}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=32768]
  prefill:
    replicas: 4
    parallelism: {tensor: 2}
    resources: {requests: {ephemeral-storage: 160Gi}}
  decode:
    replicas: 2
    parallelism: {tensor: 4}
    resources: {requests: {ephemeral-storage: 160Gi}}
