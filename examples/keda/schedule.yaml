# Four decode engines for the resource `qwen` in office hours, and one otherwise. It has not been run.
# It starts early enough for the model to load. Prefill takes another of the same.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen-decode
spec:
  scaleTargetRef: {apiVersion: kvpush.io/v1alpha1, kind: InferenceRole, name: qwen-decode}
  minReplicaCount: 1
  triggers:
    - type: cron
      metadata: {timezone: Europe/London, start: 45 7 * * 1-5, end: 0 19 * * 1-5, desiredReplicas: "4"}
