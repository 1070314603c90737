# Sizes each role of the resource `qwen` by its load. It needs the chart's PodMonitors, and has not been run.
# Each query is a total, and its threshold is what one engine should carry. By default KEDA reads no result as 0,
# and would scale down under load if the metrics went missing. So each trigger turns that off.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-8B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  networkPolicy:
    metricsFrom:  # or Prometheus cannot reach the engines
      - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
---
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
    # Prompt tokens computed each second, by both roles, since decode helps out when prefill is busy.
    # Set the threshold to about 60% of what one prefill engine computes at full load.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum(rate(vllm:prompt_tokens_by_source_total{namespace="default", resource="qwen", source="local_compute"}[2m]))
        ignoreNullValues: "false"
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
        ignoreNullValues: "false"
        threshold: "0.7"
