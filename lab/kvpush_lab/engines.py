"""How the lab runs vLLM, as a process or in a pod."""

from enum import StrEnum

from kvpush_lab import paths
from kvpush_lab.fetch.models import PACED_FOLDER, REAL_MODEL

PACED_CACHE_BLOCKS = 127  # of 64 tokens; vLLM keeps one more for itself


class Model(StrEnum):
    REAL = "real"
    PACED = "paced"

    @property
    def source(self) -> str:
        return REAL_MODEL if self is Model.REAL else str(PACED_FOLDER)

    @property
    def served_name(self) -> str:
        return REAL_MODEL if self is Model.REAL else "paced"

    @property
    def flags(self) -> list[str]:
        common = ["--enforce-eager", "--max-model-len=4096", "--no-async-scheduling", "--disable-uvicorn-access-log"]
        if self is Model.REAL:
            return [*common, "--dtype=float32", "--kv-cache-memory-bytes=256M"]
        paced = ["--dtype=bfloat16", "--kv-cache-memory-bytes=1G", "--max-num-batched-tokens=512"]
        return [*common, *paced, "--load-format=dummy"]


def engine_environment(network_device: str) -> dict[str, str]:
    return {
        # Nothing may leave the machine.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # KV travels over TCP, even between two processes on one machine.
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": network_device,
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_CACHE_ROOT": str(paths.VLLM_CACHE),
        "USER": "root",  # PyTorch asks for a name, and the lab's images have no /etc/passwd
    }
