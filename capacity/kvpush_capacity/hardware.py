"""What one engine's GPUs and link can do, as the simulator takes it."""

from dataclasses import dataclass, replace

from kvpush_capacity.step_cost import StepCost

BLOCK_TOKENS = 64
MEMORY_SHARE, WORKING_BYTES = 0.92, 6e9  # of a GPU: what vLLM takes, and what activations and CUDA graphs need of that
LINK_BYTES_PER_SECOND = 46e9  # of EFA on a P5 or P5en, for each GPU, in large pieces
STEP_NOISE = 0.05  # assumed, since the runs give only means


@dataclass(frozen=True)
class Hardware:
    step: StepCost
    cache_tokens: int
    most_tokens: int  # of one request, prompt and answer together
    push_seconds_per_token: float
    chunk_tokens: int = 8192  # vLLM's defaults on an H200, like the next
    max_requests: int = 1024
    ranks: int = 1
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
    name: str
    memory_bytes: float
    memory_bytes_per_second: float
    flops: float = 9.89e14  # in bfloat16, on dense matrices


H100, H200 = Gpu("h100_sxm", 85.5e9, 3.35e12), Gpu("h200_sxm", 150.7e9, 4.8e12)
