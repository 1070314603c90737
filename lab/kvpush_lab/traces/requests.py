"""A traced request, and the ways to cut, stretch and join traces."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

MOST_TOKENS, MOST_ANSWER_TOKENS = 4000, 500  # that `fitted` leaves a request, prompt and answer together


class Span(NamedTuple):
    """A stretch of a prompt that other prompts may share. Its id stands for all the tokens up to its end."""

    id: int
    tokens: int
    role: str = ""  # of the message that it opens. With none, it goes on with the last


@dataclass(frozen=True, slots=True)
class TracedRequest:
    at: float  # for a follow-up, when its session began
    prompt_tokens: int
    answer_tokens: int
    spans: tuple[Span, ...] = ()  # with which its prompt starts. The rest is its own
    tenant: str = ""
    session: str = ""
    pause: float | None = None  # makes it a follow-up, which is sent this long after the request before it has ended

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.answer_tokens


Trace = list[TracedRequest]
Turns = list[tuple[int, TracedRequest]]  # one client's requests, each with its place in the trace


def by_session(trace: Iterable[TracedRequest]) -> Iterator[Turns]:
    """Yields each request that comes at a fixed time, together with its follow-ups."""
    turns = Turns()
    for number, request in enumerate(trace):
        if turns and request.pause is None:
            yield turns
            turns = []
        turns.append((number, request))
    if turns:
        yield turns


def at_rate(trace: Sequence[TracedRequest], per_second: float) -> Trace:
    """Stretches a trace to that mean rate, keeping its bursts."""
    start, span = trace[0].at, trace[-1].at - trace[0].at
    stretch = (len(trace) - 1) / per_second / span if span else 0
    return [replace(request, at=(request.at - start) * stretch) for request in trace]


def fitted(trace: Sequence[TracedRequest], per_second: float) -> Trace:
    """Is `at_rate`, with each request cut to what the paced models take."""

    def cut(request: TracedRequest) -> TracedRequest:
        answer = max(1, min(request.answer_tokens, MOST_ANSWER_TOKENS))
        prompt = max(1, min(request.prompt_tokens, MOST_TOKENS - answer))
        whole = sum(end <= prompt for end in accumulate(span.tokens for span in request.spans))
        return replace(request, prompt_tokens=prompt, answer_tokens=answer, spans=request.spans[:whole])

    return list(map(cut, at_rate(trace, per_second)))


def slowed(trace: Sequence[TracedRequest], times: float) -> Trace:
    return [replace(each, at=times * each.at, pause=each.pause and times * each.pause) for each in trace]


def in_turn(*traces: Trace) -> Trace:
    """Joins traces, each starting one mean gap after the last has ended."""
    joined, start = Trace(), 0.0
    for trace in traces:
        joined += [replace(request, at=start + request.at) for request in trace]
        start += trace[-1].at * len(trace) / max(1, len(trace) - 1)
    return joined
