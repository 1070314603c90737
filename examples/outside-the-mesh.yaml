# In a namespace with a service mesh. Engines stay out of it: a proxy would sit in the side channel and in UCX's data
# path, and the operator and the routers dial engines by pod address. Routers may stay in, for their clients' sake.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-8B}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    podTemplate:
      metadata:
        labels: {sidecar.istio.io/inject: "false", istio.io/dataplane-mode: none}
        annotations: {linkerd.io/inject: disabled}
  router:
    podTemplate:
      metadata:
        # The operator reads each router's /metrics, on the port that clients use. With strict mutual TLS, put the
        # operator in the mesh too, or pairing will not hear of failed handoffs.
        # Routers dial each data-parallel endpoint at a port of its own.
        annotations:
          config.linkerd.io/skip-outbound-ports: 8000-8007
          traffic.sidecar.istio.io/excludeOutboundPorts: "8000,8001,8002,8003,8004,8005,8006,8007"
