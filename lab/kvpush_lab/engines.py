"""How the lab runs vLLM, as a process or in a pod."""

import functools
import json
import os
from enum import StrEnum
from typing import Protocol

from kvpush_lab import paths
from kvpush_lab.errors import LabError
from kvpush_lab.fetch import libfabric
from kvpush_lab.fetch.models import PACED_CONFIGS, REAL_MODEL
from kvpush_lab.progress import console
from kvpush_operator.api.profiles import Backend

PACED_CACHE_BLOCKS = 127  # of 64 tokens; vLLM keeps one more for itself
TINY_CACHE_BLOCKS = 159  # of 16 tokens
ADAPTER = "tuned"  # the name of the LoRA model's adapter


class Servable(Protocol):
    """What it takes to start an engine of a model."""

    @property
    def is_tiny(self) -> bool: ...
    @property
    def source(self) -> str: ...
    @property
    def served_name(self) -> str: ...
    @property
    def flags(self) -> list[str]: ...


class Model(StrEnum):
    REAL = "real"
    PACED = "paced"
    PACED_LONG = "paced-long"
    PACED_DEEP = "paced-deep"
    # Tiny, with random weights: one for each cache layout.
    DENSE = "dense"
    MOE = "moe"
    MLA = "mla"
    WINDOW = "window"
    MAMBA = "mamba"
    NGRAM = "ngram"
    IMAGES = "images"
    LORA = "lora"
    # Tiny too. These cannot be split between every two tensor sizes.
    ONE_KV_HEAD = "one-kv-head"
    MAMBA_ONE_GROUP = "mamba-one-group"

    @property
    def is_tiny(self) -> bool:
        return self is not Model.REAL and self not in PACED_CONFIGS

    @property
    def source(self) -> str:
        if self is Model.REAL:
            return REAL_MODEL
        folder = paths.TINY_MODELS if self.is_tiny else paths.MODELS
        return str(folder / (Model.DENSE if self is Model.LORA else self))

    @property
    def served_name(self) -> str:
        return REAL_MODEL if self is Model.REAL else self.value

    @property
    def flags(self) -> list[str]:
        """The model's vLLM flags. Async scheduling is left to vLLM, which turns it on wherever it can."""
        return [
            "--enforce-eager",
            "--disable-uvicorn-access-log",
            *(_TINY if self.is_tiny else ()),
            *_FLAGS.get(self, ()),
        ]


_PACED = ["--dtype=bfloat16", "--load-format=dummy"]
_TINY = ["--dtype=float32", "--max-model-len=1024", "--block-size=16", "--max-num-batched-tokens=128"]
_TINY += ["--max-num-seqs=16", "--kv-cache-memory-bytes=16M", f"--num-gpu-blocks-override={TINY_CACHE_BLOCKS + 1}"]
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
_FLAGS = {
    Model.REAL: [
        "--dtype=float32",
        "--max-model-len=4096",
        "--kv-cache-memory-bytes=256M",
        "--max-num-batched-tokens=256",
    ],
    Model.PACED: [*_PACED, "--max-model-len=4096", "--kv-cache-memory-bytes=1G", "--max-num-batched-tokens=512"],
    Model.PACED_LONG: [
        *_PACED,
        "--max-model-len=33000",
        "--kv-cache-memory-bytes=256M",
        "--max-num-batched-tokens=2048",
    ],
    Model.PACED_DEEP: [
        *_PACED,
        "--max-model-len=8192",
        "--kv-cache-memory-bytes=1G",
        "--max-num-batched-tokens=2048",
        "--block-size=16",
    ],
    Model.NGRAM: [f"--speculative-config={json.dumps(_NGRAM)}"],
    Model.LORA: ["--enable-lora", f"--lora-modules={ADAPTER}={paths.TINY_MODELS / 'adapter'}"],
}


@functools.cache
def default_backend() -> Backend:
    """Returns the backend that KVPUSH_LAB_BACKEND names, or else LIBFABRIC if this machine can run it."""
    if named := os.environ.get("KVPUSH_LAB_BACKEND"):
        if named not in list(Backend):
            raise LabError(f"KVPUSH_LAB_BACKEND is {named!r}, and must be {' or '.join(Backend)}")
        return Backend(named)
    try:
        libfabric.fetch_libfabric()
    except LabError as error:
        if os.environ.get("CI") == "true":
            raise
        console.print(f"NIXL's LIBFABRIC backend cannot run here, so the lab uses UCX: {error}", markup=False)
        return Backend.UCX
    return Backend.LIBFABRIC


def backend_environment(backend: Backend) -> dict[str, str]:
    """Returns the variables that an engine's image would set for this backend, and fetches its libraries."""
    if backend is Backend.UCX:
        return {}
    libfabric.fetch_libfabric()
    return libfabric.ENVIRONMENT


def engine_environment(network_device: str) -> dict[str, str]:
    return {
        # Nothing may leave the machine.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        **({"GLOO_SOCKET_IFNAME": "lo"} if network_device == "lo" else {}),  # in a pod, its host name gives its address
        # KV travels over TCP, even between two processes on one machine.
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": network_device,
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_CACHE_ROOT": str(paths.VLLM_CACHE),
        "USER": "root",  # PyTorch asks for a name, and the lab's images have no /etc/passwd
    }
