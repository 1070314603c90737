# One Job for each deployment of resources.yaml, with the same prompts. They need no GPU.
# Change both seeds for each run, or the engines will have the prompts cached.
apiVersion: batch/v1
kind: Job
metadata:
  name: benchmark-push
  labels: {benchmark: push}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: client
          image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
          command: [vllm, bench, serve, "--base-url=http://push:8000", --model=Qwen/Qwen3-32B, --disable-tqdm]
          args:
            - --dataset-name=random
            - --random-input-len=16384
            - --random-output-len=128
            - --num-prompts=200
            - --request-rate=1
            - --seed=1
          resources:
            requests: {cpu: "2", memory: 4Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: benchmark-pull
  labels: {benchmark: pull}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: client
          image: public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2
          command: [vllm, bench, serve, "--base-url=http://pull:8000", --model=Qwen/Qwen3-32B, --disable-tqdm]
          args:
            - --dataset-name=random
            - --random-input-len=16384
            - --random-output-len=128
            - --num-prompts=200
            - --request-rate=1
            - --seed=1
          resources:
            requests: {cpu: "2", memory: 4Gi}
