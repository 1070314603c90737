# Two deployments that differ only in their connector. Each takes two p5en.48xlarge nodes, so that KV crosses EFA.
# With two nodes in all, apply one at a time, with -l benchmark=push. For vLLM's own push, use NixlPush.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: push
  labels: {benchmark: push}
spec:
  kvTransfer: {connector: KVPush}
  router: {roles: Fixed}  # as they always are with a stock connector
  model: {uri: hf://Qwen/Qwen3-32B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {parallelism: {tensor: 8}}
  decode: {parallelism: {tensor: 8}}
---
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: pull
  labels: {benchmark: pull}
spec:
  kvTransfer: {connector: NixlPull}
  model: {uri: hf://Qwen/Qwen3-32B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  prefill: {parallelism: {tensor: 8}}
  decode: {parallelism: {tensor: 8}}
