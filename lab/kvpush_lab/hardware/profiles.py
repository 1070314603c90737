"""Hardware profiles: the step times, cache and link of one engine.

The step times are fitted to runs of vLLM from `silicon_sample.csv` in NVIDIA's AIConfigurator (Apache-2.0).
`kvpush-lab scenario profiles` fits them again. Those runs stop at prompts of 8,192 tokens, so the cost of attention
beyond that comes from each model's shape. So do the sizes of caches and pushes.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from kvpush_lab.hardware.step_cost import StepCost

BLOCK_TOKENS = 64
MEMORY_SHARE, WORKING_BYTES = 0.92, 6e9  # of a GPU: what vLLM takes, and what activations and CUDA graphs need of that
LINK_BYTES_PER_SECOND = 46e9  # of EFA on a P5 or P5en, for each GPU, in large pieces
ATTENTION_FLOPS = 8e14  # of one GPU, as the 70B's fit gives for its other layers. An H100 gave 5.9e14 in bfloat16
STEP_NOISE = 0.05  # assumed, since the runs give only means


@dataclass(frozen=True)
class Hardware:
    step: StepCost
    cache_tokens: int
    most_tokens: int  # of one request, prompt and answer together
    push_seconds_per_token: float
    chunk_tokens: int = 8192  # vLLM's defaults on an H200, like the next
    max_requests: int = 1024
    # The rest is the work of CPUs, as measured in the lab. Slow motion does not stretch it.
    delivery_seconds: float = 0.025  # from the router's choice until the core has the request
    delivery_seconds_per_token: float = 2e-6  # mostly to tokenize
    landing_seconds: float = 0.010  # from the end of a push until decode has heard of it

    def slowed(self, times: float) -> "Hardware":
        return replace(self, step=self.step.slowed(times), push_seconds_per_token=times * self.push_seconds_per_token)

    def scaled_down(self, prompts: int, answers: int) -> "Hardware":
        """On this, prompts and answers that are so many times shorter take as long as the real ones do."""
        step = replace(
            self.step,
            fixed=answers * self.step.fixed,
            per_token=prompts * self.step.per_token,
            per_context_token=prompts * answers * self.step.per_context_token,
            per_attention_pair=prompts**2 * self.step.per_attention_pair,
        )
        cache, most = (each // prompts // BLOCK_TOKENS * BLOCK_TOKENS for each in (self.cache_tokens, self.most_tokens))
        return Hardware(step, cache, most, prompts * self.push_seconds_per_token, self.chunk_tokens // prompts, 128)


@dataclass(frozen=True)
class Gpu:
    name: str  # in the measured runs
    memory_bytes: float
    memory_bytes_per_second: float


H100, H200 = Gpu("h100_sxm", 85.5e9, 3.35e12), Gpu("h200_sxm", 150.7e9, 4.8e12)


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
