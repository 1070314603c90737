# Sizes each role of the resource `qwen` by its load. It needs the chart's PodMonitors, and has not been run.
# Each query is a total, and its threshold is what one engine should carry.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen-prefill
spec:
  scaleTargetRef: {apiVersion: kvpush.io/v1alpha1, kind: InferenceRole, name: qwen-prefill}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {stabilizationWindowSeconds: 900}}  # several times an engine's start
  triggers:
    # Prompt tokens computed each second, by both roles: with objectives, decode helps out when prefill is short.
    # Set the threshold to about 60% of what one prefill engine computes at full load.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum(rate(vllm:prompt_tokens_by_source_total{namespace="default", resource="qwen", source="local_compute"}[2m]))
        threshold: "20000"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen-decode
spec:
  scaleTargetRef: {apiVersion: kvpush.io/v1alpha1, kind: InferenceRole, name: qwen-decode}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {stabilizationWindowSeconds: 900}}
  triggers:
    # Caches' worth of KV in use. With data parallelism, multiply the threshold by parallelism.data.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(vllm:kv_cache_usage_perc{namespace="default", resource="qwen", role="decode"})
        threshold: "0.7"
