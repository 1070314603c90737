# Two p5en.48xlarge nodes, streaming the weights from S3. Give the ServiceAccount a role that may list and read them:
#   aws eks create-pod-identity-association --cluster-name CLUSTER --namespace default \
#     --service-account llama-weights --role-arn ROLE
apiVersion: v1
kind: ServiceAccount
metadata:
  name: llama-weights
---
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: llama
spec:
  model:
    uri: s3://your-bucket/Llama-3.3-70B-Instruct
    revision: "1"  # change it whenever the files do
    servedNames: [meta-llama/Llama-3.3-70B-Instruct]
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=32768]
    serviceAccountName: llama-weights
  prefill: {replicas: 4, parallelism: {tensor: 2}}
  decode: {replicas: 2, parallelism: {tensor: 4}}
