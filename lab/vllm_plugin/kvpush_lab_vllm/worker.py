"""The CPU worker, with a quiet NIXL and a clock for the paced model."""

import sys
import time
from typing import Any, ClassVar

from vllm.v1.worker.cpu_worker import CPUWorker

NIXL_IDLE_WAIT_MICROSECONDS = 10_000


class LabWorker(CPUWorker):
    step_began: ClassVar[float] = 0.0  # lets the paced model count input preparation as part of its step

    def init_device(self) -> None:
        if self.vllm_config.kv_transfer_config is not None:
            _let_nixl_sleep()
        super().init_device()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        LabWorker.step_began = time.perf_counter()
        return super().execute_model(*args, **kwargs)


def _let_nixl_sleep() -> None:
    """NIXL's Python API gives its progress thread no idle wait, which costs a whole core for each engine."""
    from vllm.distributed.nixl_utils import NixlWrapper

    bindings = sys.modules[NixlWrapper.__module__].nixlBind
    new_agent = bindings.nixlAgent

    def new_quiet_agent(name: str, config: Any) -> Any:
        config.pthrDelay = NIXL_IDLE_WAIT_MICROSECONDS
        return new_agent(name, config)

    bindings.nixlAgent = new_quiet_agent
