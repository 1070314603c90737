"""vLLM's CPU platform, less everything that needs its compiled CPU build."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class LabPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # inductor needs a C++ compiler

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        # x86 demands triton-cpu. Any other architecture gets the model runner that needs no Triton.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        from kvpush_lab_vllm import kernels

        kernels.install()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise NotImplementedError("the lab has no MLA or sparse attention")
        return "kvpush_lab_vllm.attention.TorchAttentionBackend"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []  # with a topology, NIXL's worker pins every engine on the machine to one and the same core

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keep the block size that a GPU would get."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "kvpush_lab_vllm.worker.LabWorker"
        executor, async_scheduling = parallel.distributed_executor_backend, scheduler.async_scheduling
        super().check_and_update_config(vllm_config)
        # The CPU platform overrides these for OpenMP's sake. With one thread, they only cost process starts.
        parallel.distributed_executor_backend, scheduler.async_scheduling = executor, async_scheduling
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        vllm_config.compilation_config.custom_ops = ["none"]  # every layer in its plain PyTorch form
