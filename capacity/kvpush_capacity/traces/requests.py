"""A traced request, and a trace of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of a prompt that other prompts may share. Its id stands for all the tokens up to its end."""

    id: int
    tokens: int
    role: str = ""  # of the message that it opens. With none, it goes on with the last


@dataclass(frozen=True, slots=True)
class TracedRequest:
    at: float  # a follow-up is sent no sooner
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
