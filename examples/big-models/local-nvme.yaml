# Keeps the weights and vLLM's compile cache on each node's own NVMe disks, so a new pod on that node downloads nothing.
# The path is where EKS's AL2023 AMI mounts them as one array. Both files in ../eks set that up, and without it this
# folder is on the slow root disk. Nothing cleans it, and it is lost with the node.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: nvme
spec:
  model: {uri: hf://deepseek-ai/DeepSeek-R1}
  engine:
    image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
    args: [--max-model-len=131072]
    env:
      - {name: HF_HOME, value: /nvme/huggingface}
      - {name: VLLM_CACHE_ROOT, value: /nvme/vllm}
    podTemplate:
      spec:
        containers:
          - name: vllm
            volumeMounts: [{name: nvme, mountPath: /nvme}]
        volumes:
          - name: nvme
            hostPath: {path: /mnt/k8s-disks/0/kvpush, type: DirectoryOrCreate}
  prefill: {parallelism: {tensor: 8, expert: true}}
  decode: {parallelism: {data: 8, expert: true}, args: [--max-num-batched-tokens=2048]}
