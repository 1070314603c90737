"""A worker extension that says what really runs the model. Tests call it through vLLM's `/collective_rpc`."""

from typing import Any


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


def _name(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"
