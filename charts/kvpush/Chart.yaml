apiVersion: v2
name: kvpush
description: An operator for prefill/decode vLLM serving with push-mode KV transfer
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
