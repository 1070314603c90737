"""The lab's platform for engines that run vLLM's GPU runner, with its Triton kernels in Triton's interpreter."""

from typing import Any

from vllm.platforms.interface import DeviceCapability

from kvpush_lab_vllm.platform import LabPlatform

HOPPER = DeviceCapability(9, 0)


class InterpretedPlatform(LabPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return HOPPER  # vLLM asks before it lets a Triton kernel write fp8

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "kvpush_lab_vllm.gpu.worker.InterpretedWorker"
        vllm_config.kernel_config.enable_jit_warmup = False  # the interpreter compiles nothing
        super().check_and_update_config(vllm_config)
