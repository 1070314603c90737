# One model in two zones. A request that one zone cannot serve goes to the other.
# Put in your own Gateway, host name and kvpush image. See docs/gateway.md.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-a
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  placement: {zone: us-west-2a}
---
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen-b
spec:
  model: {uri: hf://Qwen/Qwen3-32B, servedNames: [qwen]}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  placement: {zone: us-west-2b}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: models
spec:
  replicas: 2
  selector: {matchLabels: {app: models}}
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  template:
    metadata: {labels: {app: models}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/arch: amd64}
      terminationGracePeriodSeconds: 1820  # for long answers. It exits sooner, once it is idle
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: models}}
      containers:
        - name: model-router
          image: 123456789012.dkr.ecr.us-west-2.amazonaws.com/kvpush:0.1.0
          command: [kvpush, model-router, --host=]
          args:
            - --model=qwen=http://qwen-a:8000
            - --model=qwen=http://qwen-b:8000
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          lifecycle: {preStop: {sleep: {seconds: 5}}}  # until the gateway has heard that it stops
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: models
spec:
  selector: {app: models}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: models
spec:
  parentRefs: [{name: your-gateway}]
  hostnames: [llm.example.com]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      timeouts: {request: 0s}  # none, since an answer can take minutes
      backendRefs: [{name: models, port: 8000}]
