"""Works out how much load one engine can take, from the pace that the engines have learned of their own steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kvpush_connector.contract import Identity, Role
from kvpush_connector.load_report import LoadReport
from kvpush_operator.api.spec import Spec
from kvpush_operator.autoscaling.samples import Readings, Sample

USUAL_WAIT_SECONDS = 2  # that a prompt may queue for, if there is no objective that can be met
UNREACHABLE = 1.1  # an objective for each token is out of reach below this many empty steps
FULLEST_STEP = 0.9  # of the time that the objective allows beyond an empty step
FULLEST_CACHE = 0.9
MOST_COMING = 0.25  # of decode's requests. If more wait for their KV, prefill is short of engines, and not decode
TELLING_BATCH = 8  # a smaller one says too little about what each stream adds to a step


@dataclass(frozen=True)
class Capacity:
    """One engine's, when it is fully used."""

    per_second: float  # prompt tokens for prefill, and answer steps for decode
    wait_seconds: float = 0.0  # for which a burst may queue
    limit: str | None = None  # says which objective no count can meet


def capacity_of(role: Role, spec: Spec, readings: Readings, samples: Sequence[Sample]) -> Capacity | None:
    """Returns None until the role's engines have done enough of its work to tell."""
    return (_of_prefill if role is Role.PREFILL else _of_decode)(spec, readings, samples)


def _of_prefill(spec: Spec, readings: Readings, samples: Sequence[Sample]) -> Capacity | None:
    def seconds_per_token(identity: Identity, load: LoadReport) -> float:
        chunk = identity.layout.chunk_tokens if identity.layout else math.inf
        return (load.seconds_per_token or 0) + (load.step_seconds or 0) / max(1, chunk)

    # With no prefill engine that serves, decode computes the prompts, and its pace is the best guess.
    reports = readings.reports(Role.PREFILL) or readings.reports(Role.DECODE)
    if not (paces := [seconds_per_token(*each) for each in reports if each[1].seconds_per_token]):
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
    reports = readings.reports(Role.DECODE) or readings.reports(Role.PREFILL)
    if not (steps := [_step_times(load) for _, load in reports if load.step_seconds]):
        return None
    empty, for_a_stream = (fmean(each) for each in zip(*steps, strict=True))
    held, streams = sum(each.decode_held_tokens for each in samples), sum(each.decode_streams for each in samples)
    streams = max(streams, (1 - MOST_COMING) * (streams + sum(each.decode_coming_streams for each in samples)))
    held_by_a_stream = max(1.0, held / streams) if streams else 1.0
    batch = fmean(
        min(each.max_requests or 1, FULLEST_CACHE * (each.kv_cache_tokens or math.inf) / held_by_a_stream)
        for each, _ in reports
    )
    limit = None
    if objective := spec.objectives.time_per_output_token_milliseconds:
        tokens_per_step = sum(each.answer_tokens for each in samples) / max(1, sum(e.answer_steps for e in samples))
        allowed = objective / 1e3 * max(1.0, tokens_per_step)
        if allowed < UNREACHABLE * empty:
            limit = f"No count can meet {objective} ms for each token: an idle engine's step is nearly that, or more."
        elif for_a_stream:
            batch = min(batch, FULLEST_STEP * (allowed - empty) / for_a_stream)
    batch = max(1.0, batch)
    return Capacity(spec.decode.parallelism.data * batch / (empty + batch * for_a_stream), limit=limit)


def _step_times(load: LoadReport) -> tuple[float, float]:
    """Returns the seconds of an empty step, and what each stream adds. On a GPU, much of that is reading its KV."""
    fixed, per_token = load.step_seconds or 0, load.seconds_per_token or 0
    empty = min(fixed, load.least_step_seconds or fixed)
    return empty, per_token + (fixed - empty) / max(TELLING_BATCH, load.streams)
