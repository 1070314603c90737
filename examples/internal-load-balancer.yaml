# An internal Network Load Balancer, by the AWS Load Balancer Controller, with an API key:
#   kubectl create secret generic qwen-api --from-literal=key="$(openssl rand -hex 32)"
# A new target takes minutes to register, and routers roll in seconds. So turn on the controller's readiness gate, which
# makes a rollout wait for that. It applies to pods that are made once the balancer exists:
#   kubectl label namespace NAMESPACE elbv2.k8s.aws/pod-readiness-gate-inject=enabled
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: qwen
spec:
  model: {uri: hf://Qwen/Qwen3-8B}
  engine: {image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2}
  router:
    apiKeySecretRef: {name: qwen-api, key: key}
    service:
      type: LoadBalancer
      loadBalancerClass: service.k8s.aws/nlb
      annotations:
        service.beta.kubernetes.io/aws-load-balancer-scheme: internal
        service.beta.kubernetes.io/aws-load-balancer-nlb-target-type: ip
        # A stream is silent while it queues and prefills, and a whole answer until its end. The balancer drops a
        # connection that is idle for longer than this.
        service.beta.kubernetes.io/aws-load-balancer-listener-attributes.TCP-8000: tcp.idle_timeout.seconds=3600
    podTemplate:
      spec:
        terminationGracePeriodSeconds: 1935  # this pause, then router.drainTimeoutSeconds, then time to exit
        containers:
          - name: router
            lifecycle:
              preStop: {sleep: {seconds: 120}}  # a balancer takes far longer than kube-proxy to stop sending
