"""A load: the requests of a built-in shape or of a file, sorted out so that trials can be drawn from it."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.traces.files import has_sessions, read_sessions, read_trace
from kvpush_capacity.traces.requests import Trace, TracedRequest, by_session
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import Workload, synthetic_sessions, synthetic_trace

SHAPE_REQUESTS, SHAPE_SESSIONS, SHAPE_TURNS = 10_000, 64, 60
TEMPLATE_MARGIN_TOKENS = 128  # of the context, since a model's chat template may be longer than the one assumed
LONGEST_GAP = 20  # times the usual one. A longer lull would squeeze the rest of a trial into bursts
COMMON_SHARE = 0.05  # of the sessions. A span that so many have, such as a system prompt, is everyone's


class Shape(StrEnum):
    CHAT = "chat"
    CODE = "code"
    AGENTS = "agents"


class Request(NamedTuple):
    traced: TracedRequest
    old_spans: int  # how many of its first spans an earlier request had

    @property
    def old_tokens(self) -> int:
        return sum(span.tokens for span in self.traced.spans[: self.old_spans])


@dataclass(frozen=True)
class Load:
    name: str
    sessions: list[list[Request]]  # in the order of their starts. Most have one request
    has_own_rate: bool = False  # its times are those of real traffic
    too_long: int = 0  # the requests that were left out for that

    @staticmethod
    def of(name: str, trace: Trace, has_own_rate: bool = False) -> "Load":
        seen, sessions = set[int](), list[list[Request]]()
        for turns in by_session(trace):
            session = []
            for _, each in turns:
                old = next((place for place, span in enumerate(each.spans) if span.id not in seen), len(each.spans))
                seen.update(span.id for span in each.spans[old:])
                session += [Request(each, old)] * bool(each.prompt_tokens and each.answer_tokens)
            sessions += [session] * bool(session)
        if not sessions:
            raise CapacityError(f"{name} has no request with both a prompt and an answer")
        return Load(name, sessions, has_own_rate)

    def within(self, most_tokens: int) -> "Load":
        """Leaves out the requests that do not fit that context."""
        room = most_tokens - TEMPLATE_MARGIN_TOKENS
        fitting = ([each for each in session if each.traced.tokens <= room] for session in self.sessions)
        sessions = [each for each in fitting if each]
        if (too_long := len(self.requests) - sum(map(len, sessions))) > len(self.requests) / 2:
            raise CapacityError(
                f"{too_long / len(self.requests):.0%} of the requests of {self.name} are longer than the model's"
                f" context of {most_tokens:,} tokens. Choose another load, or raise --max-model-len"
            )
        return replace(self, sessions=sessions, too_long=self.too_long + too_long)

    @cached_property
    def requests(self) -> list[Request]:
        return [each for session in self.sessions for each in session]

    @cached_property
    def lone(self) -> list[Request]:
        return [session[0] for session in self.sessions if len(session) == 1]

    @cached_property
    def lone_gaps(self) -> list[float]:
        """From each to the next. Each time is spread over a tick of the load's clock, which may count whole minutes."""
        chance, times = random.Random(1), sorted(each.traced.at for each in self.lone)
        tick = min((after - before for before, after in pairwise(times) if after > before), default=1)
        gaps = [after - before for before, after in pairwise(sorted(at + tick * chance.random() for at in times))]
        usual = fmean(sorted(gaps)[: int(0.99 * len(gaps))] or [1])
        return [*(min(each, LONGEST_GAP * usual) for each in gaps), usual]

    @cached_property
    def prompt_tokens(self) -> float:
        """The mean, like the next two."""
        return fmean(each.traced.prompt_tokens for each in self.requests)

    @cached_property
    def new_tokens(self) -> float:
        return self.prompt_tokens - fmean(each.old_tokens for each in self.requests)

    @cached_property
    def answer_tokens(self) -> float:
        return fmean(each.traced.answer_tokens for each in self.requests)

    @cached_property
    def pause_seconds(self) -> float:
        return fmean(each.traced.pause or 0 for each in self.requests)

    @cached_property
    def common_spans(self) -> set[int]:
        users = Counter(span for it in self.sessions for span in {s.id for each in it for s in each.traced.spans})
        return {span for span, count in users.items() if count >= max(2, COMMON_SHARE * len(self.sessions))}

    @property
    def peak_rate(self) -> float | None:
        """The requests a second in its busiest minute, if it has a rate of its own."""
        times = sorted(each.traced.at for each in self.requests)
        if not self.has_own_rate or times[-1] - times[0] < 1:
            return None
        return max(Counter(int(at - times[0]) // 60 for at in times).values()) / min(60, times[-1] - times[0])

    def __str__(self) -> str:
        cached = 1 - self.new_tokens / self.prompt_tokens
        return (
            f"{self.name}: a mean of {self.prompt_tokens:,.0f} tokens in"
            + f" ({cached:.0%} of them sent before)" * (cached >= 0.005)
            + f" and {self.answer_tokens:,.0f} out"
            + f", without {self.too_long:,} requests that are too long for the model" * bool(self.too_long)
        )


def read_load(source: str) -> Load:
    """Takes a shape's name, a path, or - for standard input."""
    path = Path(source)
    if source == Shape.AGENTS:
        sessions = [replace(each, turns=each.turns[:SHAPE_TURNS]) for each in synthetic_sessions(SHAPE_SESSIONS)]
        return Load.of(source, trace_of(sessions, 1))
    if source in list(Shape):
        return Load.of(source, synthetic_trace(Workload(source), SHAPE_REQUESTS))
    if source != "-" and not path.exists():
        raise CapacityError(f"the load {source!r} is no file, and none of the shapes {', '.join(Shape)}")
    if has_sessions(path):
        if not (sessions := [each for each in read_sessions(path) if each.turns]):
            raise CapacityError(f"{path} has no JSON file with a session")
        return Load.of(path.name or source, trace_of(sessions, 1))
    return Load.of("standard input" if source == "-" else path.name, read_trace(path), has_own_rate=True)
