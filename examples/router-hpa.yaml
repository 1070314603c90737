# Scales the routers of the resource `qwen`. A router can use one core, and requests half of one.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen-router
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: qwen-router}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: AverageValue, averageValue: 500m}}
