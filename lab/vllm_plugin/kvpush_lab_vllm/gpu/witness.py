"""A worker extension that says what really runs the model, and can slow it. Tests call it by `/collective_rpc`."""

from collections.abc import Callable
from typing import Any

import torch

LAG_CYCLES = 20_000_000  # about 10 ms


class Witness:
    model_runner: Any
    vllm_config: Any

    def describe_runner(self) -> dict[str, object]:
        runner, config = self.model_runner, self.vllm_config
        return {
            "runner": _name(runner),
            "sampler": _name(runner.sampler),
            "speculator": runner.speculator and _name(runner.speculator),
            "attention": sorted({group.backend.get_name() for groups in runner.attn_groups for group in groups}),
            "device": runner.device.type,
            "async_scheduling": config.scheduler_config.async_scheduling,
            "cache_dtype": config.cache_config.cache_dtype,
            "block_size": config.cache_config.block_size,
            "layout": config.cache_config.get_resolved_kv_cache_layout().name,
        }

    def lag_like_a_large_model(self) -> None:
        """Keeps the GPU busy before each forward pass and each draft, so that the CPU runs ahead of it.

        A tiny model's kernels end as soon as they are launched, which would hide a push that comes too soon.
        """
        runner = self.model_runner
        runner.prepare_attn = _lagging(runner.prepare_attn)
        if runner.speculator:
            runner.speculator.propose = _lagging(runner.speculator.propose)


def _lagging(launch: Callable[..., Any]) -> Callable[..., Any]:
    def lag_and_launch(*args: Any, **kwargs: Any) -> Any:
        torch.cuda._sleep(LAG_CYCLES)
        return launch(*args, **kwargs)

    return lag_and_launch


def _name(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"
