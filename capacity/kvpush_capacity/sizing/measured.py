"""Takes an engine's step times from what running engines have learned of their own steps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from statistics import median

from kvpush_capacity.hardware import STEP_NOISE, Hardware
from kvpush_capacity.step_cost import StepCost
from kvpush_connector.contract import Identity
from kvpush_connector.step_time import StepTimeModel

TELLING_ANSWERS = 50  # an endpoint with fewer has seen little but probes, from which it cannot learn a slope
PLAUSIBLE_SLOPE = 0.5, 3  # times the estimate. Any other was learned from too narrow a range of sizes


class Figure(StrEnum):
    STEP = "a step's fixed time"
    TOKEN = "the time for a prompt's token"
    CONTEXT = "the time to read the context"
    ATTENTION = "attention in long prompts"
    CACHE = "the cache's size"
    LINK = "the link's speed"


def measure(
    own: Sequence[Identity], alike: Sequence[Identity], guess: Hardware | None
) -> tuple[Hardware, set[Figure]] | None:
    """Also says which figures were measured. The others are those of `guess`, or else count as nothing.

    `own` are one role's endpoints. `alike` also has the other role's, if they are the same size on the same GPUs, since
    decode may never have timed a prompt. Returns None if too little is known.
    """
    reports = [(each.load, StepTimeModel.of(each, each.load)) for each in alike if each.load]
    used = [(load, pace) for load, pace in reports if load.totals.answers >= TELLING_ANSWERS or load.position > 1000]
    cost, layout = guess.step if guess else StepCost(0, 0, noise=STEP_NOISE), own[0].layout
    found = {
        Figure.STEP: _median(pace.empty_seconds for load, pace in reports if load.least_step_seconds)
        or (None if guess else _median(pace.empty_seconds for _, pace in reports)),
        Figure.CONTEXT: _slope((pace.seconds_per_context_token for _, pace in used), cost.per_context_token),
        Figure.ATTENTION: _slope((pace.seconds_per_pair for _, pace in used), cost.per_attention_pair),
        Figure.CACHE: _median(each.kv_cache_tokens for each in own),
        Figure.LINK: _median(load.push_seconds_per_token for load, _ in reports),
    }
    if cost.all_experts:  # a larger batch also reads more experts, and the engine counts that as context
        found[Figure.CONTEXT] = None
    per_pair = found[Figure.ATTENTION] or cost.per_attention_pair
    found[Figure.TOKEN] = _median(
        max(load.seconds_per_token / 2, load.seconds_per_token - per_pair * load.position)
        for load, _ in used or reports
        if load.seconds_per_token
    )
    cache_tokens = found[Figure.CACHE] or (guess and guess.cache_tokens)
    if not (layout and cache_tokens and (guess or (found[Figure.STEP] and found[Figure.TOKEN]))):
        return None
    fixed, per_token = found[Figure.STEP], found[Figure.TOKEN] or cost.per_token
    step = replace(
        cost,
        fixed=max(fixed / 2, fixed - per_token - cost.all_experts * cost.routed_share) if fixed else cost.fixed,
        per_token=per_token,
        per_context_token=found[Figure.CONTEXT] or cost.per_context_token,
        per_attention_pair=per_pair,
    )
    link = found[Figure.LINK] or (guess.push_seconds_per_token if guess else 0)
    sizes = layout.chunk_tokens, own[0].max_requests or Hardware.max_requests, own[0].tensor_parallel_size
    return Hardware(step, int(cache_tokens), layout.max_tokens, link, *sizes), {it for it in found if found[it]}


def rescale(estimate: Hardware, measured: Hardware, its_estimate: Hardware) -> Hardware:
    """Corrects the estimate for one tensor size by as much as that for another was off."""
    step = replace(
        estimate.step,
        fixed=estimate.step.fixed * measured.step.fixed / its_estimate.step.fixed,
        per_token=estimate.step.per_token * measured.step.per_token / its_estimate.step.per_token,
    )
    # A cache is never made larger, since an engine that does not fit would not start.
    cache_tokens = int(estimate.cache_tokens * min(1, measured.cache_tokens / max(1, its_estimate.cache_tokens)))
    link = estimate.push_seconds_per_token * measured.push_seconds_per_token / its_estimate.push_seconds_per_token
    return replace(measured, step=step, cache_tokens=cache_tokens, push_seconds_per_token=link, ranks=estimate.ranks)


def _median(values: Iterable[float | None]) -> float | None:
    known = list(filter(None, values))
    return median(known) if known else None


def _slope(values: Iterable[float | None], estimate: float) -> float | None:
    slope, (least, most) = _median(values), PLAUSIBLE_SLOPE
    return slope if slope and (not estimate or least <= slope / estimate <= most) else None
