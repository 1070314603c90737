# A real model on the lab's CPU-only cluster. docs/lab.md has the steps.
apiVersion: kvpush.io/v1alpha1
kind: DisaggregatedInference
metadata:
  name: smol
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    cacheClaimName: models  # `kvpush-lab up` makes this claim, with the weights on it
  engine:
    image: localhost/vllm:0.36.0-lab
    args:
      - --enforce-eager
      - --disable-uvicorn-access-log
      - --dtype=float32
      - --max-model-len=4096
      - --kv-cache-memory-bytes=256M
      - --max-num-batched-tokens=256
    env:
      - {name: FI_PROVIDER, value: tcp}  # the lab's EFAs carry nothing
  router:
    roles: Fixed  # or a single request on idle engines would not be split
