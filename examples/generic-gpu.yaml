# Any cluster with NVIDIA GPUs. KV travels by UCX: over RDMA if the pods are given a device, and otherwise over TCP,
# which is far slower. `kvpush status qwen` shows the bandwidth.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-8B}
  engine: {image: vllm/vllm-openai:v0.35.0}
  hardware: {profile: gpu}
  prefill:
    resources:
      requests: {cpu: 8, memory: 48Gi}
  decode:
    resources:
      requests: {cpu: 8, memory: 48Gi}
