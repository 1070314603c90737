"""vLLM's CPU model runner, made to treat the KV connector as the GPU runner does.

It uses the GPU runner's own code to call the connector's hooks, which from vLLM 0.35 also polls between steps. And it
hands back a step's output before the step has ended, as a promise.
"""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu.kv_connector import get_kv_connector

from kvpush_lab_vllm.device import DEVICE, Event


def get_timed_kv_connector(config: Any, caches: Any) -> Any:
    """A GPU cannot start a step until the connector's first hooks have returned, so their time delays the paced one."""
    if "output_copy_stream" in inspect.signature(get_kv_connector).parameters:
        # Since vLLM 0.36 it takes two more, which only its KV checksums use.
        connector = get_kv_connector(config, None, caches, None)
    else:
        connector = get_kv_connector(config, caches)
    pre_forward = connector.pre_forward

    def timed_pre_forward(*args: Any, **kwargs: Any) -> None:
        began = time.monotonic()
        pre_forward(*args, **kwargs)
        DEVICE.launched_at += time.monotonic() - began

    connector.pre_forward = timed_pre_forward
    return connector


standalone_model_runner.get_kv_connector = get_timed_kv_connector


@dataclass
class PendingOutput(AsyncModelRunnerOutput):
    output: Any
    ready_at: float
    add_transfer_results: Callable[[Any], None] | None
    late_work: Event | None  # that the output waits for

    def get_output(self) -> Any:
        time.sleep(max(0.0, self.ready_at - time.monotonic()))
        if self.late_work:
            self.late_work.synchronize()
        if self.add_transfer_results:
            self.add_transfer_results(self.output)
        return self.output

    def get_kv_connector_output(self) -> Any:
        return self.output.kv_connector_output


class LabRunner(StandaloneCPUModelRunner):
    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        DEVICE.launched_at = time.monotonic()
        if hasattr(self.kv_connector, "handle_preemptions"):  # since vLLM 0.36, which only the GPU runner calls
            self.kv_connector.handle_preemptions(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens:
            DEVICE.finish_awaited()
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, grammar_output: Any) -> PendingOutput | None:
        if self.execute_model_state is None:
            return None
        taker = getattr(self.kv_connector, "transfer_results_taker", lambda: None)()  # new in vLLM 0.35
        late_work = Event() if getattr(self.kv_connector, "requires_step_completion", False) else None  # and in 0.36
        if late_work:
            late_work.record()
        return PendingOutput(self.finish_step(grammar_output), DEVICE.output_ready_at, taker, late_work)

    def finish_step(self, grammar_output: Any) -> Any:
        return super().sample_tokens(grammar_output)
