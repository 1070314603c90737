"""Turns routers' log lines into a trace. They hold no prompt, but say how much of each was sent before, and by whom.

A request shares that much with the last request of its conversation. If it has none, it shares it with the last that
began with the same prefix, but only as much as is usual for that prefix: the rest is its own history, from before the
log began. What it does not share is a new *run* of tokens. So each prompt is a list of pieces of runs, and a span ends
wherever any prompt's piece does.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import msgspec

from kvpush_capacity.traces.public import Count, Line, Seconds, seconds_at
from kvpush_capacity.traces.requests import Span, Trace, TracedRequest
from kvpush_capacity.traces.sessions import LONGEST_PAUSE_SECONDS

GRAIN_TOKENS = 16  # each piece is a multiple of this, so that rough counts do not make a span of every token
LEAST_HISTORY_TOKENS = 256  # less than this, beyond what is usual for a prefix, is an error of counting
CLOCK_SLACK_SECONDS = 0.5  # a turn may seem to begin before the last has ended, if another router served that


class _Entry(msgspec.Struct):
    time: datetime
    message: str
    request_id: str = ""
    tenant: str = ""
    total_ms: Seconds = 0
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    repeated_tokens: Count = 0
    conversation: str = ""
    prefix: str = ""

    @property
    def began_at(self) -> float:
        return seconds_at(self.time) - self.total_ms / 1e3


class _Piece(NamedTuple):
    run: int
    start: int  # in the prompt, like the next
    end: int


@dataclass
class _Prompt:
    entry: _Entry
    pieces: list[_Piece]
    session: list["_Prompt"] = field(default_factory=list)
    unseen_pieces: int = 0  # that many of its first repeat a request from before the log began

    @property
    def tokens(self) -> int:
        return self.pieces[-1].end if self.pieces else 0


def read_router_log(lines: Sequence[Line]) -> Trace:
    """A request with no answer stands for what was sent before the log began."""
    entries = (line.as_json(_Entry, "a line of a router's log") for line in lines)
    # Logs that were saved one after another may overlap.
    requests = {(each.time, each.request_id): each for each in entries if each.message == "request"}
    served = (each for each in requests.values() if each.prompt_tokens and each.completion_tokens)
    in_order = sorted(served, key=lambda each: (each.began_at, each.request_id))
    runs, sessions = _Runs(_common_tokens(in_order)), list[list[_Prompt]]()
    for entry in in_order:
        prompt = runs.add(entry)
        if len(prompt.session) == 1:
            sessions.append(prompt.session)
    return [each for number, session in enumerate(sessions) for each in _requests_of(session, number, runs)]


def _common_tokens(entries: Sequence[_Entry]) -> dict[str, int]:
    """For each prefix, how much nine in ten of its conversations repeat when they are first seen."""
    firsts = {each.conversation or id(each): each for each in reversed(entries)}
    repeats = defaultdict[str, list[int]](list)
    for each in firsts.values():
        repeats[each.prefix] += [each.repeated_tokens] * bool(each.repeated_tokens)
    return {prefix: sorted(some)[len(some) // 10] for prefix, some in repeats.items() if some}


class _Runs:
    def __init__(self, common_tokens: dict[str, int]) -> None:
        self._common_tokens = common_tokens
        self._by_conversation: dict[str, _Prompt] = {}  # the latest, here and below
        self._by_prefix: dict[str, _Prompt] = {}
        self._ends: list[list[int]] = []  # of each run's spans, in order
        self._roles: dict[int, str] = {}  # of the runs that open a message
        self._spans = dict[_Piece, tuple[Span, ...]]()

    def add(self, entry: _Entry) -> _Prompt:
        tokens, repeated = (each - each % GRAIN_TOKENS for each in (entry.prompt_tokens, entry.repeated_tokens))
        last_turn = self._by_conversation.get(entry.conversation)
        source = last_turn or self._by_prefix.get(entry.prefix)
        repeated = shared = min(tokens, repeated)
        if not last_turn and repeated > (common := self._common_tokens.get(entry.prefix, 0)) + LEAST_HISTORY_TOKENS:
            shared = common - common % GRAIN_TOKENS
        prompt = _Prompt(entry, self._start_of(source, shared) if source else [])
        if last_turn and prompt.tokens == last_turn.tokens < tokens - GRAIN_TOKENS:
            answer = min(last_turn.entry.completion_tokens, (tokens - prompt.tokens) // 2)
            self._extend(prompt, prompt.tokens + max(GRAIN_TOKENS, answer - answer % GRAIN_TOKENS), "assistant")
            self._extend(prompt, tokens, "user")
        elif repeated > (shared if source else 0):
            self._extend(prompt, repeated)
            prompt.unseen_pieces = len(prompt.pieces)
        self._extend(prompt, tokens)
        if last_turn and entry.began_at >= seconds_at(last_turn.entry.time) - CLOCK_SLACK_SECONDS:
            prompt.session = last_turn.session
        prompt.session.append(prompt)
        for latest, key in ((self._by_conversation, entry.conversation), (self._by_prefix, entry.prefix)):
            if key:
                latest[key] = prompt
        return prompt

    def _start_of(self, source: _Prompt, tokens: int) -> list[_Piece]:
        pieces = [each for each in source.pieces if each.start < tokens]
        if pieces and pieces[-1].end > tokens:
            pieces[-1] = pieces[-1]._replace(end=tokens)
            if tokens not in (ends := self._ends[pieces[-1].run]):
                bisect.insort(ends, tokens)
        return pieces

    def _extend(self, prompt: _Prompt, end: int, role: str = "") -> None:
        if end > prompt.tokens:
            self._roles[len(self._ends)] = role
            prompt.pieces.append(_Piece(len(self._ends), prompt.tokens, end))
            self._ends.append([end])

    def spans_of(self, piece: _Piece) -> tuple[Span, ...]:
        """Add every prompt before asking for this."""
        if piece not in self._spans:
            ends = [each for each in self._ends[piece.run] if each <= piece.end]
            self._spans[piece] = tuple(
                Span(piece.run << 32 | end, end - start, self._roles[piece.run] * (start == piece.start))
                for start, end in zip([piece.start, *ends], ends, strict=False)
            )
        return self._spans[piece]


def _requests_of(session: list[_Prompt], number: int, runs: _Runs) -> Iterator[TracedRequest]:
    name, ended_at = f"session-{number}" if len(session) > 1 else "", None
    for prompt in session:
        entry, spans = prompt.entry, tuple(span for piece in prompt.pieces for span in runs.spans_of(piece))
        if unseen := prompt.pieces[: prompt.unseen_pieces]:
            old = tuple(span for piece in unseen for span in runs.spans_of(piece))
            yield TracedRequest(entry.began_at, unseen[-1].end, 0, old)
        pause = None if ended_at is None else round(min(max(0, entry.began_at - ended_at), LONGEST_PAUSE_SECONDS), 3)
        sizes = entry.prompt_tokens, entry.completion_tokens
        yield TracedRequest(entry.began_at, *sizes, spans, entry.tenant, name, pause)
        ended_at = seconds_at(entry.time)
