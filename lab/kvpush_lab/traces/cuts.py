"""Cuts traces down to what the lab's engines and cores can serve."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

from kvpush_capacity.traces.files import read_sessions, read_trace
from kvpush_capacity.traces.requests import Trace, TracedRequest, at_rate
from kvpush_capacity.traces.sessions import BLOCK_TOKENS, Session, Turn
from kvpush_capacity.traces.synthetic import Workload, synthetic_sessions, synthetic_trace
from kvpush_lab.errors import LabError

MOST_TOKENS, MOST_ANSWER_TOKENS = 4000, 500  # that `fitted` leaves a request, prompt and answer together


def some_requests(path: Path | None, otherwise: Workload, skip: int, count: int) -> Trace:
    """Returns a part of a file's trace. With no file, it is a part of a synthetic one."""
    whole = read_trace(path) if path else synthetic_trace(otherwise, skip + count)
    if len(whole) < skip + count:
        raise LabError(f"{path} has {len(whole)} requests, and {skip + count} are needed")
    return whole[skip : skip + count]


def some_sessions(path: Path | None, count: int, most_turns: int, most_tokens: int, skip: int = 0) -> list[Session]:
    """Likewise for sessions. Each ends before its first turn of more than `most_tokens`, so some are left out."""

    def cut(session: Session) -> Session:
        fits = [BLOCK_TOKENS * len(turn.blocks) + turn.answer_tokens < most_tokens for turn in session.turns]
        return replace(session, turns=session.turns[: min(most_turns, [*fits, False].index(False))])

    whole = read_sessions(path) if path else synthetic_sessions(skip + 4 * count)
    sessions = list(islice((each for each in map(cut, islice(whole, skip, None)) if each.turns), count))
    if len(sessions) < count:
        raise LabError(f"{path} has {len(sessions)} sessions that fit {most_tokens:,} tokens, and {count} are needed")
    return sessions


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


def scaled_down(session: Session, prompts: int, answers: int, longest_pause: float) -> Session:
    """Has prompts and answers that are so many times shorter. It keeps every nth block, so the same prefixes match."""
    turns = [
        Turn(turn.blocks[prompts - 1 :: prompts], max(2, turn.answer_tokens // answers), min(turn.pause, longest_pause))
        for turn in session.turns
    ]
    return Session(session.shared_blocks // prompts, [turn for turn in turns if turn.blocks])
