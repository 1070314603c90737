"""vLLM's CPU platform, less everything that needs its compiled CPU build."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, Platform

from kvpush_lab_vllm import device


class LabPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # inductor needs a C++ compiler
    Event = device.Event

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
        if attn_selector_config.use_sparse:
            raise NotImplementedError("the lab has no sparse attention")
        if attn_selector_config.use_mla:
            return "kvpush_lab_vllm.latent_attention.LatentAttentionBackend"
        return "kvpush_lab_vllm.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "kvpush_lab_vllm.collectives.GlooCommunicator"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []  # with a topology, NIXL's worker pins every engine on the machine to one and the same core

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keeps the block size that a GPU would get, which grows only so that a block can hold a Mamba state."""
        if vllm_config.model_config.is_hybrid:
            Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "kvpush_lab_vllm.worker.LabWorker"
        parallel.assigned_physical_gpu_ids = None  # which the CPU platform would take for NUMA nodes
        # The CPU platform overrides these for the sake of OpenMP and its own MLA kernel. The lab uses neither.
        kept = [
            (part, name, getattr(part, name))
            for part, names in (
                (parallel, ["distributed_executor_backend"]),
                (scheduler, ["async_scheduling", "enable_chunked_prefill", "max_num_batched_tokens"]),
                (vllm_config.cache_config, ["block_size", "enable_prefix_caching"]),
            )
            for name in names
        ]
        super().check_and_update_config(vllm_config)
        for part, name, value in kept:
            setattr(part, name, value)
        if vllm_config.speculative_config and vllm_config.speculative_config.method == "ngram":
            type(vllm_config)._get_standalone_cpu_model_runner_unsupported_features = lambda self: []  # see ngram.py
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        vllm_config.compilation_config.custom_ops = ["none"]  # every layer in its plain PyTorch form
