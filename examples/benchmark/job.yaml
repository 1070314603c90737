# Sends the same prompts to both deployments of resources.yaml, one after the other. It needs no GPU.
# Change the seed for each run, or the engines will have the prompts cached.
apiVersion: batch/v1
kind: Job
metadata:
  name: benchmark
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      initContainers:
        - name: push
          image: &image public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
          command: &bench
            - vllm
            - bench
            - serve
            - --model=Qwen/Qwen3-32B
            - --dataset-name=random
            - --random-input-len=16384
            - --random-output-len=128
            - --num-prompts=200
            - --request-rate=1
            - --seed=1
            - --disable-tqdm
          args: ["--base-url=http://push:8000"]
          resources: &resources
            requests: {cpu: "2", memory: 4Gi}
      containers:
        - name: pull
          image: *image
          command: *bench
          args: ["--base-url=http://pull:8000"]
          resources: *resources
