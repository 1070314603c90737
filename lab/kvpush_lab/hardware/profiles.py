"""Hardware profiles: the step times, cache and link of one engine.

The step times are fitted to runs of vLLM from `silicon_sample.csv` in NVIDIA's AIConfigurator (Apache-2.0).
`kvpush-lab scenario profiles` fits them again. Those runs stop at prompts of 8,192 tokens, so the cost of attention
beyond that comes from each model's shape. So do the sizes of caches and pushes.
"""

from dataclasses import dataclass
from enum import StrEnum

from kvpush_capacity.hardware import (
    BLOCK_TOKENS,
    H100,
    H200,
    LINK_BYTES_PER_SECOND,
    MEMORY_SHARE,
    STEP_NOISE,
    WORKING_BYTES,
    Gpu,
    Hardware,
)
from kvpush_capacity.step_cost import StepCost

ATTENTION_FLOPS = 8e14  # of one GPU, as the 70B's fit gives for its other layers. An H100 gave 5.9e14 in bfloat16


@dataclass(frozen=True)
class Deployment:
    """A model on some GPUs. Layers with a sliding window are left out, since they cost next to nothing."""

    model: str
    precision: str  # as the measured runs name it
    gpu: Gpu
    gpus: int
    weight_bytes: float
    kv_bytes_per_token: int
    attention_width: int  # layers, times query heads, times their size
    routed_share: float = 1.0

    @property
    def least_per_context_token(self) -> float:
        """No step reads KV faster than the memory allows."""
        return self.kv_bytes_per_token / (self.gpus * self.gpu.memory_bytes_per_second)

    def step_cost(self, fixed: float, per_token: float, per_context_token: float, all_experts: float = 0) -> StepCost:
        """Adds what follows from its shape to the fitted costs."""
        per_pair = 4 * self.attention_width / (self.gpus * ATTENTION_FLOPS)
        return StepCost(fixed, per_token, per_context_token, per_pair, all_experts, self.routed_share, STEP_NOISE)

    def hardware(self, step: StepCost) -> Hardware:
        """It takes any request that fits its cache, since agents' sessions outgrow these models' 131,072 tokens."""
        room = self.gpus * (MEMORY_SHARE * self.gpu.memory_bytes - WORKING_BYTES) - self.weight_bytes
        blocks = int(room / self.kv_bytes_per_token / BLOCK_TOKENS)
        push_seconds = self.kv_bytes_per_token / (self.gpus * LINK_BYTES_PER_SECOND)
        return Hardware(step, blocks * BLOCK_TOKENS, min(2**20, (blocks - 1) * BLOCK_TOKENS), push_seconds)


class Profile(StrEnum):
    SMALL = "32b"
    LARGE = "70b"
    MOE = "moe"

    @property
    def hardware(self) -> Hardware:
        deployment = DEPLOYMENTS[self]
        return deployment.hardware(deployment.step_cost(*FITTED[self]))


# The sample's one smaller model, an 8B, is no use: its runs imply prompts computed faster than an H200's peak allows.
DEPLOYMENTS = {
    Profile.SMALL: Deployment("Qwen/Qwen3-32B", "", H100, 2, 65.5e9, 256 * 1024, 64 * 64 * 128),
    Profile.LARGE: Deployment("meta-llama/Llama-3.1-70B", "fp8", H200, 4, 73e9, 320 * 1024, 80 * 64 * 128),
    Profile.MOE: Deployment("openai/gpt-oss-120b", "fp4", H200, 2, 65e9, 36 * 1024, 18 * 64 * 64, routed_share=4 / 128),
}
# The arguments of `step_cost`.
FITTED: dict[Profile, tuple[float, ...]] = {
    Profile.SMALL: (0.0142, 4.91e-05, 5.29e-08),
    Profile.LARGE: (0.0093, 4.13e-05, 2.01e-08),
    Profile.MOE: (0.00354, 1.99e-05, 3.84e-09, 0.00861),
}
# The model `paced-long`, with a small cache. It is no real GPU: its steps are slow, and ignore the context.
PACED = Hardware(StepCost(0.030, 0.00015), 32_768, 4096, 2e-6, chunk_tokens=512, max_requests=128)
