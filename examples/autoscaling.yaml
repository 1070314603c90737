# Each role follows the load, within 16 GPUs in all. After half an hour with no request, every engine stops.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-8B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  objectives: {timeToFirstTokenMilliseconds: 2000, timePerOutputTokenMilliseconds: 40}
  prefill: {autoscaling: {minReplicas: 1, maxReplicas: 12}}
  decode: {autoscaling: {minReplicas: 1, maxReplicas: 12}}
  autoscaling: {maxGPUs: 16, idleSecondsToZero: 1800}
  router: {queueTimeoutSeconds: 600} # so that the request which wakes it outlasts the engines' start
