apiVersion: v1
kind: Namespace
metadata:
  name: kvpush-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
