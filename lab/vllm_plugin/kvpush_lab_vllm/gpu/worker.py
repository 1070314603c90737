"""vLLM's CPU worker around the unchanged GPU runner. Importing it has vLLM replace CUDA's streams and events."""

import importlib
import sys
from contextlib import nullcontext
from unittest.mock import patch

import torch
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.ops import triton_unified_attention
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from kvpush_lab_vllm import experts
from kvpush_lab_vllm.gpu import interpreter
from kvpush_lab_vllm.gpu.platform import HOPPER, InterpretedPlatform
from kvpush_lab_vllm.worker import NIXL_IDLE_WAIT_MICROSECONDS, _let_nixl_sleep

LAYERS = "vllm.model_executor.layers.mamba"


class InterpretedWorker(cpu_worker.CPUWorker):
    def init_device(self) -> None:
        interpreter.install()
        torch.cuda.get_device_capability = lambda device=None: HOPPER
        torch.accelerator.device_index = lambda index: nullcontext()
        # These are tuned to fill a GPU. In the interpreter a segment or a tile costs the same, whatever its size.
        triton_attn.NUM_PAR_SOFTMAX_SEGMENTS = 2
        triton_unified_attention._get_tile_size = lambda *args, **kwargs: 64
        (backend,) = self.vllm_config.kv_transfer_config.kv_connector_extra_config["backends"]
        _let_nixl_sleep(NIXL_IDLE_WAIT_MICROSECONDS[backend])
        if self.model_config.is_moe:
            experts.install()
        if self.model_config.is_hybrid:
            _use_gpu_linear_attention()
        with patch.object(cpu_worker, "CPUModelRunner", GPUModelRunner):
            super().init_device()


class _GpuView:
    """The platform as the linear attention layer sees it: not a CPU, so that the layer takes its Triton path."""

    def is_cpu(self) -> bool:
        return False

    def is_cuda_alike(self) -> bool:
        return True

    def __getattr__(self, name: str) -> object:
        return getattr(InterpretedPlatform(), name)


def _use_gpu_linear_attention() -> None:
    """On a CPU, vLLM swaps this layer's Triton kernels for C++ ones. This swaps them back."""
    layer = importlib.import_module(f"{LAYERS}.gdn.qwen_gdn_linear_attn")
    convolution = sys.modules[f"{LAYERS}.ops.causal_conv1d"]
    with patch.object(InterpretedPlatform, "is_cpu", lambda self: False):
        importlib.reload(convolution)
    names = {name: getattr(convolution, name) for name in ("causal_conv1d_fn", "causal_conv1d_update")}
    vars(layer).update(names, current_platform=_GpuView())
