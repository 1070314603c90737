"""The CPU worker, with the lab's model runner and kernels, and a NIXL that sleeps when it is idle."""

import sys
from typing import Any

import numpy as np
from vllm.v1.worker.cpu_worker import CPUWorker

from kvpush_lab_vllm import experts, mamba, offload, paced_link
from kvpush_lab_vllm.ngram import NgramRunner
from kvpush_lab_vllm.platform import LabPlatform
from kvpush_lab_vllm.runner import LabRunner

# UCX's progress thread wakes early when data comes. LIBFABRIC's does not, so its wait adds to every push.
NIXL_IDLE_WAIT_MICROSECONDS = {"UCX": 10_000, "LIBFABRIC": 1_000}


class LabWorker(CPUWorker):
    def init_device(self) -> None:
        if transfer := self.vllm_config.kv_transfer_config:
            settings = transfer.kv_connector_extra_config
            if children := settings.get("connectors"):
                settings = children[0]["kv_connector_extra_config"]
                offload.install()
            (backend,) = settings.get("backends", ["UCX"])
            _let_nixl_sleep(NIXL_IDLE_WAIT_MICROSECONDS[backend])
            if block_ms := getattr(self.model_config.hf_config, "pace_push_block_ms", 0):
                paced_link.install(block_ms / 1e3)
            if getattr(self.model_config.hf_config, "pace_misplaces_pushes", False):
                _misplace_pushes()
        if self.model_config.is_moe:
            experts.install()
        if self.model_config.is_hybrid:
            mamba.install()
        # A pod sees one GPU for each of its ranks, and vLLM tells from that number which ranks share a node.
        LabPlatform.device_count = staticmethod(lambda: self.parallel_config.local_world_size)
        super().init_device()
        self.model_runner.__class__ = NgramRunner if self.vllm_config.speculative_config else LabRunner


def _misplace_pushes() -> None:
    """Makes each write put its pieces in each other's places, as a fault in a cache's layout would."""
    from vllm.distributed.nixl_utils import NixlWrapper

    prepare = NixlWrapper.make_prepped_xfer

    def prepare_shifted(agent: Any, operation: str, ours: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        return prepare(agent, operation, ours, np.roll(sources, 1), *args, **kwargs)

    NixlWrapper.make_prepped_xfer = prepare_shifted


def _let_nixl_sleep(microseconds: int) -> None:
    """NIXL's Python API gives its progress thread no idle wait, which costs a whole core for each engine."""
    from vllm.distributed.nixl_utils import NixlWrapper

    bindings = sys.modules[NixlWrapper.__module__].nixlBind
    new_agent = bindings.nixlAgent

    def new_quiet_agent(name: str, config: Any) -> Any:
        config.pthrDelay = microseconds
        return new_agent(name, config)

    bindings.nixlAgent = new_quiet_agent
