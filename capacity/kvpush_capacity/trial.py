"""Draws a *trial* from a load: some seconds of it, at a given rate. Every system gets the very same one.

A trial stands for a slice of traffic that has been going on for long.
- Its *history* is sent first, so that the caches hold what its requests repeat from before its start.
- Its first requests are not counted, because they find the engines empty.
- Its last are not counted either. At its end every request is cut off, and a stream is judged by its pace so far.

Lone requests come at the times of one stretch of the load, brought closer or spread out, so they keep its bursts. Their
sizes are from all over the load, or one stretch of long prompts would stand for the whole. Sessions keep their pauses,
so a higher rate has more of them at once, each at some random point of its life.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.traces.load import Load, Request
from kvpush_capacity.traces.requests import Trace, TracedRequest
from kvpush_operator.api import autoscaling

LEAD_IN, LEAD_OUT = 0.25, 0.1  # of its time
ANSWERS_IN_A_TRIAL, PAUSES_IN_A_TRIAL, FIRST_TOKENS_IN_A_TRIAL = 8, 4, 10
LONG_PROMPT_TOKENS, LONG_PROMPT_TTFT_SECONDS = 10_000, 10
LEAST_REQUESTS = 4
RUN, PARTS = 8, 16  # lone requests are taken this many at a time, from that many parts of the load in turn


@dataclass(frozen=True)
class Trial:
    rate: float
    seconds: float
    history: Trace  # each asks for one token
    requests: Trace
    counted: list[int]  # their places
    new_tokens: int  # of its prompts, that were not sent before

    def history_for(self, clients: int) -> Trace:
        """Deals the history out to that many clients, which each wait for one request before they send the next."""
        hands = (self.history[client::clients] for client in range(clients))
        return [replace(each, pause=0 if place else None) for hand in hands for place, each in enumerate(hand)]


def objectives_for(load: Load, in_spec: autoscaling.Objectives, ttft_ms: int | None, tpot_ms: int | None) -> Objectives:
    """Each is the one that is given, or else the resource's, or else a usual one."""
    usual = Objectives(LONG_PROMPT_TTFT_SECONDS) if load.prompt_tokens > LONG_PROMPT_TOKENS else Objectives()
    return Objectives(
        (ttft_ms or in_spec.time_to_first_token_milliseconds or 1e3 * usual.ttft_seconds) / 1e3,
        (tpot_ms or in_spec.time_per_output_token_milliseconds or 1e3 * usual.tpot_seconds) / 1e3,
    )


def least_seconds(load: Load, objectives: Objectives) -> float:
    """A shorter trial would be only a burst, which any fleet absorbs."""
    return max(
        ANSWERS_IN_A_TRIAL * load.answer_tokens * objectives.tpot_seconds,
        PAUSES_IN_A_TRIAL * load.pause_seconds,
        FIRST_TOKENS_IN_A_TRIAL * objectives.ttft_seconds,
    )


def draw_trial(load: Load, objectives: Objectives, rate: float, seconds: float, seed: int) -> Trial:
    """With one seed, a higher rate has the requests of a lower one, and more."""
    sessions = [each for each in load.sessions if len(each) > 1]
    count = max(LEAST_REQUESTS, round(rate * seconds))
    lone_count = round(count * len(load.lone) / len(load.requests))
    drawn = [
        *_draw_lone(load, lone_count, seconds, random.Random(seed)),
        *_draw_sessions(load, sessions, count - lone_count, seconds, objectives, random.Random(seed)),
    ]
    drawn.sort(key=lambda turns: turns[0].traced.at)
    requests = [each.traced for turns in drawn for each in turns]
    end = seconds - min(seconds / 2, max(LEAD_OUT * seconds, objectives.ttft_seconds))
    counted = [place for place, each in enumerate(requests) if LEAD_IN * seconds <= each.at <= end]
    counted = counted or [len(requests) // 2]  # it may have only a few requests
    new_tokens = sum(each.traced.prompt_tokens - each.old_tokens for turns in drawn for each in turns)
    return Trial(rate, seconds, list(_history_of(drawn)), requests, counted, new_tokens)


def _draw_lone(load: Load, count: int, seconds: float, chance: random.Random) -> Iterator[list[Request]]:
    if not count:
        return
    lone, gaps = load.lone, load.lone_gaps
    first = chance.randrange(len(lone))
    apart = max(len(lone) // PARTS, RUN * math.ceil(count / (RUN * PARTS)))  # so that none is taken twice
    runs = (first + run % PARTS * apart + run // PARTS * RUN for run in range(math.ceil(count / RUN)))
    places = [divmod(start + number, len(lone)) for start in runs for number in range(RUN)][:count]
    times = list(accumulate((gaps[(first + number) % len(lone)] for number in range(count)), initial=0.0))
    for (lap, place), at in zip(places, times, strict=False):
        yield [_copy(load, lone[place], lap, seconds * at / times[-1], session="", pause=None)]


def _draw_sessions(
    load: Load,
    sessions: Sequence[list[Request]],
    count: int,
    seconds: float,
    objectives: Objectives,
    chance: random.Random,
) -> Iterator[list[Request]]:
    """Each turn has a time of its own, at which a system that meets the objectives has ended the one before."""

    def gap(before: TracedRequest, after: TracedRequest) -> float:
        return objectives.ttft_seconds + before.answer_tokens * objectives.tpot_seconds + (after.pause or 0)

    if not count:
        return
    times = [list(accumulate((gap(a.traced, b.traced) for a, b in pairwise(each)), initial=0.0)) for each in sessions]
    lives, copy = list(accumulate(each[-1] + seconds for each in times)), 0
    while count > 0:
        (number,) = chance.choices(range(len(sessions)), cum_weights=lives)
        start, copy = chance.uniform(-times[number][-1], seconds), copy + 1
        timed = zip(sessions[number], times[number], strict=True)
        if turns := [(each, start + at) for each, at in timed if 0 <= start + at < seconds][:count]:
            count -= len(turns)
            yield [
                _copy(load, each, copy, at, f"session-{copy}", 0 if place else None)
                for place, (each, at) in enumerate(turns)
            ]


def _copy(load: Load, request: Request, copy: int, at: float, session: str, pause: float | None) -> Request:
    """Another copy has other words, or it would find itself cached."""
    spans, common = request.traced.spans, load.common_spans if request.traced.spans else ()
    if copy:
        spans = tuple(it if it.id in common else it._replace(id=hash((it.id, copy)) % 2**62) for it in spans)
    return request._replace(traced=replace(request.traced, at=at, spans=spans, session=session, pause=pause))


def _history_of(drawn: list[list[Request]]) -> Iterator[TracedRequest]:
    seen = set[int]()
    for request in (each for turns in drawn for each in turns):
        traced, old = request.traced, request.traced.spans[: request.old_spans]
        if old and old[-1].id not in seen:
            yield replace(traced, at=0, prompt_tokens=request.old_tokens, answer_tokens=1, spans=old, pause=None)
        seen.update(span.id for span in traced.spans)
