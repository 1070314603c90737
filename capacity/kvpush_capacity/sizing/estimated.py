"""Estimates an engine's step times and cache from a model's shape and a GPU's data sheet.

The constants are chosen to match runs of vLLM on H100s and H200s, from `silicon_sample.csv` in NVIDIA's AIConfigurator
(Apache-2.0). `kvpush-lab scenario sizing` reports their error. No run on a Blackwell GPU has checked them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvpush_capacity import hardware
from kvpush_capacity.hardware import BLOCK_TOKENS, H100, H200, Gpu, Hardware
from kvpush_capacity.sizing.model_shape import ModelShape
from kvpush_capacity.step_cost import StepCost
from kvpush_operator.api.profiles import ProfileName

GPUS = {
    ProfileName.P5EN: H200,
    ProfileName.P5E: H200,
    ProfileName.P5: H100,
    ProfileName.P6_B200: Gpu("b200", 192e9, 7.7e12, 2.25e15),
    ProfileName.P6_B300: Gpu("b300", 287e9, 7.7e12, 2.25e15),
}
FLOPS_SHARE, EXPERTS_FLOPS_SHARE, BANDWIDTH_SHARE = 0.8, 0.4, 0.8  # of the data sheet's
# More GPUs do not shorten these two, which are for launching kernels and exchanging results.
LAYER_SECONDS = 75e-6  # in each step
ACTIVATION_SECONDS, EXPERTS_ACTIVATION_SECONDS = 2.6e-11, 7e-11  # for each token, layer and hidden value


@dataclass(frozen=True)
class Flags:
    """Those of vLLM's that change the estimates."""

    most_tokens: int | None = None
    memory_share: float = hardware.MEMORY_SHARE
    kv_value_bytes: int = 2
    quantizes_to_fp8: bool = False
    chunk_tokens: int = Hardware.chunk_tokens
    max_requests: int = Hardware.max_requests

    @staticmethod
    def of(args: Sequence[str]) -> "Flags":
        words = [word for each in args for word in (each.split("=", 1) if each.startswith("-") else [each])]
        given = {flag.replace("_", "-"): value for flag, value in pairwise(words)}
        return Flags(
            int(_number(given.get("--max-model-len"))) or None,
            _number(given.get("--gpu-memory-utilization")) or Flags.memory_share,
            1 if given.get("--kv-cache-dtype", "").startswith("fp8") else 2,
            (given.get("--quantization") or given.get("-q")) == "fp8",
            int(_number(given.get("--max-num-batched-tokens"))) or Flags.chunk_tokens,
            int(_number(given.get("--max-num-seqs"))) or Flags.max_requests,
        )


def _number(text: str | None) -> float:
    """As in vLLM, 1k is 1,000 and 1K is 1,024. Anything else, such as `auto`, counts as not given."""
    scale = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get((text or " ")[-1])
    digits = (text or "")[: -1 if scale else None]
    return float(digits) * (scale or 1) if digits.replace(".", "", 1).isdecimal() else 0


def estimate(shape: ModelShape, gpu: Gpu, tensor: int, flags: Flags) -> Hardware:
    """Its cache may be too small for its longest request, and vLLM would then not start."""
    bandwidth, kv_bytes = gpu.memory_bytes_per_second, flags.kv_value_bytes * shape.kv_values(tensor)
    work = shape.dense.parameters / FLOPS_SHARE + shape.routed_share * shape.experts.parameters / EXPERTS_FLOPS_SHARE
    activation = EXPERTS_ACTIVATION_SECONDS if shape.experts.parameters else ACTIVATION_SECONDS
    step = StepCost(
        shape.dense.bytes / (tensor * bandwidth) + LAYER_SECONDS * shape.layers,
        2 * work / (tensor * gpu.flops * (1 + shape.is_fp8)) + activation * shape.layers * shape.hidden_size,
        kv_bytes / (BANDWIDTH_SHARE * bandwidth),
        4 * shape.attention_layers * shape.heads * shape.head_size / (tensor * FLOPS_SHARE * gpu.flops),
        shape.experts.bytes / (tensor * BANDWIDTH_SHARE * bandwidth),
        shape.routed_share,
        hardware.STEP_NOISE,
    )
    room = flags.memory_share * gpu.memory_bytes - hardware.WORKING_BYTES - shape.weight_bytes / tensor
    return Hardware(
        step,
        max(0, int(room / kv_bytes / BLOCK_TOKENS)) * BLOCK_TOKENS,
        flags.most_tokens or shape.context_tokens,
        kv_bytes / hardware.LINK_BYTES_PER_SECOND,
        flags.chunk_tokens,
        flags.max_requests,
        tensor,
    )
