"""Works out how much load one engine can take, from the pace that the engines have learned of their own steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kvpush_connector.contract import Role
from kvpush_connector.step_time import UNREACHABLE, StepTimeModel
from kvpush_operator.api.spec import Spec
from kvpush_operator.autoscaling.samples import Readings, Sample

USUAL_WAIT_SECONDS = 2  # that a prompt may queue for, if there is no objective that can be met
FULLEST_STEP = 0.9  # of the time that the objective allows beyond an empty step
FULLEST_CACHE = 0.9
MOST_COMING = 0.25  # of decode's requests. If more wait for their KV, prefill is short of engines, and not decode


@dataclass(frozen=True)
class Capacity:
    """One engine's, when it is fully used."""

    per_second: float  # tokens to compute
    wait_seconds: float = 0.0  # for which a burst may queue
    limit: str | None = None  # says which objective no count can meet


def capacity_of(role: Role, spec: Spec, readings: Readings, samples: Sequence[Sample]) -> Capacity | None:
    """Returns None until the role's engines have done enough of its work to tell."""
    return (_of_prefill if role is Role.PREFILL else _of_decode)(spec, readings, samples)


def _of_prefill(spec: Spec, readings: Readings, samples: Sequence[Sample]) -> Capacity | None:
    # With no prefill engine that serves, decode computes the prompts, and its pace is the best guess.
    reports = readings.reports(Role.PREFILL) or readings.reports(Role.DECODE)
    if not (
        paces := [StepTimeModel.of(each, load).prompt_seconds(1) for each, load in reports if load.seconds_per_token]
    ):
        return None
    per_second = spec.prefill.parallelism.data / fmean(paces)
    if not (objective := spec.objectives.time_to_first_token_milliseconds):
        return Capacity(per_second, USUAL_WAIT_SECONDS)
    requests = sum(each.placed + each.not_begun for each in samples)
    mean_prompt = sum(each.prompt_tokens for each in samples) / requests if requests >= len(samples) / 10 else 0
    if (wait_seconds := objective / 1e3 - mean_prompt * fmean(paces)) > 0:
        return Capacity(per_second, wait_seconds)
    limit = f"No count can meet {objective} ms to the first token: a mean prompt takes an idle engine longer."
    return Capacity(per_second, USUAL_WAIT_SECONDS, limit)


def _of_decode(spec: Spec, readings: Readings, samples: Sequence[Sample]) -> Capacity | None:
    """Finds the most tokens that one step may have, in the present mix of streams and decode's own prompts."""
    reports = readings.reports(Role.DECODE) or readings.reports(Role.PREFILL)
    if not (models := [StepTimeModel.of(each, load) for each, load in reports if load.step_seconds is not None]):
        return None
    empty = fmean(each.empty_seconds for each in models)
    for_a_stream = fmean(each.seconds_per_stream for each in models)
    steps, tokens = sum(each.answer_steps for each in samples), sum(each.decode_tokens for each in samples)
    of_streams = max(1e-6, steps / tokens) if tokens > 0 else 1.0
    for_a_token = of_streams * for_a_stream + (1 - of_streams) * _decodes_seconds_per_token(spec, readings)
    held = _held_by_a_stream(samples)
    batch = fmean(
        min(each.max_requests or 1, FULLEST_CACHE * (each.kv_cache_tokens or math.inf) / held) for each, _ in reports
    )
    in_a_step, limit = min(batch / of_streams, *(each.chunk_tokens for each in models)), None
    if objective := spec.objectives.time_per_output_token_milliseconds:
        allowed = objective / 1e3 * max(1.0, sum(each.answer_tokens for each in samples) / max(1, steps))
        if allowed < UNREACHABLE * empty:
            limit = f"No count can meet {objective} ms for each token: an idle engine's step is nearly that, or more."
        elif for_a_token and steps:
            in_a_step = min(in_a_step, FULLEST_STEP * (allowed - empty) / for_a_token)
    in_a_step = max(1.0, in_a_step)
    seconds = empty + in_a_step * for_a_token
    return Capacity(spec.decode.parallelism.data * in_a_step / seconds, limit=limit) if seconds else None


def _held_by_a_stream(samples: Sequence[Sample]) -> float:
    """The room in the cache for each running stream, which includes its share of the room that waits for KV."""
    held, streams = sum(each.decode_held_tokens for each in samples), sum(each.decode_streams for each in samples)
    streams = max(streams, (1 - MOST_COMING) * (streams + sum(each.decode_coming_streams for each in samples)))
    return max(1.0, held / streams) if streams else 1.0


def _decodes_seconds_per_token(spec: Spec, readings: Readings) -> float:
    """One that has computed only short prompts has not learned this. Prefill's then stands in, rank for rank."""
    for role in (Role.DECODE, Role.PREFILL):
        known = [(each, load.seconds_per_token) for each, load in readings.reports(role) if load.seconds_per_token]
        if known:
            ranks = spec.decode.parallelism.tensor
            return fmean(seconds * each.tensor_parallel_size / ranks for each, seconds in known)
    return 0.0
