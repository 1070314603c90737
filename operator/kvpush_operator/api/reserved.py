"""The vLLM flags and variables that a user may not set, or only for both roles, grouped by the error message."""

# vLLM reads "_" as "-", takes `--flag=value` and `--flag.key value`, and accepts any unambiguous start of a flag.
FLAG_NAME = "^(-[nqr]|--?[a-z][-_a-z0-9]*)"
# Flags in their own right, though they start like one of those below.
NOT_ABBREVIATIONS = ("-dc",)

OWNED_FLAGS = {
    "kvpush sets --tensor-parallel-size: use parallelism.tensor": "--tensor-parallel-size -tp",
    "kvpush sets this flag: use model.uri, model.revision or model.servedNames": (
        "--model --revision --served-model-name"
    ),
    "kvpush sets the KV connector, which this flag would replace: use kvTransfer or kvOffload": (
        "--kv-transfer-config --kv-offloading-size"
    ),
    "kvpush sets --shutdown-timeout: use drainTimeoutSeconds": "--shutdown-timeout",
    "engines serve plain HTTP to the router, from one process, at an address that kvpush sets: remove the flag,"
    " and see router.service and router.apiKeySecretRef": (
        "--host --port --uds --grpc --headless --api-server-count -asc --api-key --ssl-keyfile --ssl-certfile"
    ),
    "a --config file could hold flags that kvpush sets: give each flag in args": "--config",
    "kvpush lays engines out over GPUs and nodes: use parallelism.data, .pipeline and .tensor": (
        "--data-parallel-size --data-parallel-size-local --data-parallel-rank --data-parallel-start-rank"
        " --data-parallel-external-lb --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb"
        " --pipeline-parallel-size --nnodes --node-rank -dp -dpl -dpn -dpr -dpe -dph -dpm -pp -n -r"
    ),
    "context parallelism is not supported": "--decode-context-parallel-size --prefill-context-parallel-size -dcp -pcp",
}

# They shape the prompt's tokens or the KV cache, or set a limit that both legs of a request must pass.
SHARED_FLAGS = {
    "prefill and decode must agree on this flag: move it to engine.args, or give both the same --flag=value": (
        "--dtype --quantization --quantization-config -q --hf-overrides --hf-config-path --code-revision"
        " --kv-cache-dtype --kv-cache-dtype-skip-layers --block-size --attention-backend"
        " --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-block-size"
        " --disable-sliding-window --enable-sliding-window"
        " --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --enable-hybrid-kv-cache-manager"
        " --tokenizer --tokenizer-mode --tokenizer-revision --chat-template --chat-template-content-format"
        " --default-chat-template-kwargs --mm-processor-kwargs --max-model-len"
        " --enable-lora --disable-lora --lora-modules"
    ),
}

OWNED_VARIABLES = {
    "kvpush sets this variable": (
        "VLLM_NIXL_SIDE_CHANNEL_HOST VLLM_NIXL_SIDE_CHANNEL_PORT"
        " KVPUSH_ENGINE_NAME KVPUSH_POD_UID KVPUSH_PAIRING_KEY KVPUSH_TOPOLOGY_FILE KVPUSH_EFAS"
        " KVPUSH_CACHE KVPUSH_MODEL_COMMIT KVPUSH_SHAPE KVPUSH_FIRST_POD_HOST"
        " KVPUSH_PEERS KVPUSH_ADAPTERS_FILE KVPUSH_ADAPTERS_FOLDER KVPUSH_PREFLIGHT KVPUSH_INTERNAL_KEY_FILE"
    ),
    "a key on the engines would lock the router out: use router.apiKeySecretRef": "VLLM_API_KEY",
    "kvpush numbers the data-parallel ranks: use parallelism.data": "VLLM_DP_SIZE VLLM_DP_RANK VLLM_DP_RANK_LOCAL",
    "libfabric aborts when this variable is set": "FI_EFA_MTU_SIZE FI_EFA_TX_IOV_LIMIT FI_EFA_RX_IOV_LIMIT",
}

SHARED_VARIABLES = {
    "prefill and decode must agree on this variable: move it to engine.env": (
        "VLLM_KV_CACHE_LAYOUT VLLM_SSM_CONV_STATE_LAYOUT FI_PROVIDER"
    ),
}

# Both roles may set these, or neither. Each flag is given by its shortest start that vLLM accepts.
# A decode engine's drafter reads KV that only prefill's drafter can have made, but n-gram and suffix drafts have none.
DRAFT_FLAG_STARTS = ("--specu", "--spec-", "-sc")
DRAFTS_WITHOUT_KV = ("ngram", "suffix")
BOTH_ROLES_FLAG_STARTS = {
    "--attention-config": ("--attention-c", "-ac"),
    "--enable-auto-tool-choice, --tool-call-parser and the other tool-choice flags": (
        "--enable-a",
        "--tool-c",
        "--tool-p",
        "--tool-st",
        "--exc",
    ),
    "--limit-mm-per-prompt and the other flags for images, audio and video": (
        "--lim",
        "--la",
        "--me",
        "--allowed-l",
        "--allowed-med",
        "--enable-mm",
        "--in",
        "--video-",
    ),
}
RUST_FRONTEND_VARIABLE = "VLLM_USE_RUST_FRONTEND"
