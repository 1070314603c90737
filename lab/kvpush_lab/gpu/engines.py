"""The cases of the GPU runner's tests, and how their engines run on each device."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from kvpush_lab.engines import default_backend
from kvpush_lab.fetch import engine, gpu
from kvpush_lab.gpu.machine import Device
from kvpush_lab.stack import Stack, mock_stack
from kvpush_operator.api.profiles import Backend

DEVICE_VARIABLE = "KVPUSH_LAB_DEVICE"
CHUNK_TOKENS = 64
DRAFT_TOKENS = 2
# What a GPU's engines take from the user's environment, to find the card, its driver and the compilers.
INHERITED = ("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "LD_LIBRARY_PATH", "CC")


class Case(StrEnum):
    DENSE = "dense"
    EAGLE = "eagle"
    FP8 = "fp8"
    LINEAR = "linear"


@dataclass(frozen=True)
class GpuModel:
    """A case's model, as `Stack.start_engine` takes it."""

    case: Case
    device: Device
    is_tiny = False  # which would have the stack make the other tiny models

    @property
    def source(self) -> str:
        return str(gpu.MODELS / (Case.DENSE if self.case is Case.FP8 else self.case))

    @property
    def served_name(self) -> str:
        return self.case.value

    @property
    def dtype(self) -> str:
        """Neither a GPU's attention nor linear attention takes float32, and the interpreter cannot add bfloat16."""
        if self.device is Device.CUDA and self.case is Case.FP8:
            return "bfloat16"  # the only type that FlashAttention 3 gives from an fp8 cache
        return "float16" if self.device is Device.CUDA or self.case is Case.LINEAR else "float32"

    @property
    def flags(self) -> list[str]:
        flags = [f"--dtype={self.dtype}", "--max-model-len=4096", "--block-size=16", "--max-num-seqs=4"]
        flags += [f"--max-num-batched-tokens={CHUNK_TOKENS}", "--kv-cache-memory-bytes=64M"]
        flags += ["--disable-uvicorn-access-log", "--worker-extension-cls=kvpush_lab_vllm.gpu.witness.Witness"]
        flags += ["--gpu-memory-utilization=0.1" if self.device is Device.CUDA else "--enforce-eager"]
        if self.case is Case.EAGLE:
            drafter = {"method": "eagle", "model": f"{self.source}/drafter", "num_speculative_tokens": DRAFT_TOKENS}
            flags.append(f"--speculative-config={json.dumps(drafter)}")
        if self.case is Case.FP8:
            flags.append("--kv-cache-dtype=fp8")
        return flags


def chosen_device() -> Device:
    return Device(os.environ.get(DEVICE_VARIABLE, Device.INTERPRETER))


def prepare(device: Device) -> tuple[Path, Backend, dict[str, str]]:
    """Fetches what this device's engines need, and returns their Python, NIXL backend and environment variables."""
    if device is Device.CUDA:
        python, backend = gpu.fetch_cuda_engine(), Backend.UCX  # since the machine may have no EFA
        variables = {name: os.environ[name] for name in INHERITED if name in os.environ} | {
            "PATH": f"{python.parent}:{os.environ.get('PATH', os.defpath)}",
            "PYTHONPATH": str(gpu.PLUGIN),  # for the witness. vLLM loads only plugins that are installed
            "UCX_TLS": "tcp,self,cuda_copy",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        }
    else:
        python, backend = engine.PYTHON, default_backend()
        variables = {
            "PYTHONPATH": str(gpu.fetch_triton()),
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",  # only then does vLLM accept a Triton that has no driver
            "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # tuning a kernel needs a GPU's clock
        }
    gpu.fetch_gpu_models(python)
    return python, backend, variables


@contextmanager
def gpu_stack(device: Device) -> Iterator[Stack]:
    """Is `process_stack` for engines of a `GpuModel`."""
    python, backend, variables = prepare(device)
    with mock_stack(backend) as stack:
        stack.python = python
        stack.engine_variables = variables | {"VLLM_SERVER_DEV_MODE": "1"}  # which serves the witness, on loopback
        yield stack
