"""The five loads on which kvpush is held against unsplit serving, for a fleet of any size.

Each is from the second half of its public trace. The scheduler's constants were tuned on the first.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from itertools import cycle, islice
from pathlib import Path

from kvpush_capacity.traces.requests import Trace, at_rate
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import Workload
from kvpush_lab.traces.cuts import in_turn, some_requests, some_sessions

SECOND_HALVES = {Workload.CHAT: (5054, 5054), Workload.CODE: (2870, 2870)}  # where each starts, and its length
FIRST_SESSION, SESSIONS, TURNS = 58, 40, 15
CODE_FOR_A_CHAT = 1 / 8  # requests a second that are about as heavy


class Load(StrEnum):
    AGENTS = "agents"
    CHAT = "chat"
    CODE = "code"
    SHORT = "short"  # the chats, with a tenth of each prompt
    MIX = "mix"  # chat, then code, then chat


# Enough that the load lasts for several answers' time. A shorter one is only a burst, which any fleet absorbs.
REQUESTS_FOR_AN_ENGINE = {Load.SHORT: 600, Load.CHAT: 150}


@dataclass(frozen=True)
class Files:
    """Without one, that trace is synthetic."""

    chat: Path | None
    code: Path | None
    agents: Path | None


@cache
def trace_for(load: Load, files: Files, engines: int, most_tokens: int) -> Trace:
    """It has one request a second, or one new session. A large fleet gets the same ones again, as other clients."""
    count = 1200 + REQUESTS_FOR_AN_ENGINE.get(load, 75) * engines
    match load:
        case Load.AGENTS:
            sessions = some_sessions(files.agents, SESSIONS, TURNS, most_tokens, FIRST_SESSION)
            return trace_of(list(islice(cycle(sessions), 16 + 6 * engines)), 1)
        case Load.CHAT:
            return _requests(files.chat, Workload.CHAT, count)
        case Load.CODE:
            return _requests(files.code, Workload.CODE, count)
        case Load.SHORT:
            chats = _requests(files.chat, Workload.CHAT, count)
            return [replace(each, prompt_tokens=max(40, each.prompt_tokens // 10)) for each in chats]
        case Load.MIX:
            chats, code = _requests(files.chat, Workload.CHAT, count), _requests(files.code, Workload.CODE, count // 8)
            halves = at_rate(chats[: count // 2], 1), at_rate(chats[count // 2 :], 1)
            return in_turn(halves[0], at_rate(code, CODE_FOR_A_CHAT), halves[1])


def quickened(trace: Trace, times: float) -> Trace:
    """Sessions begin more often, and keep their pauses."""
    return [replace(each, at=each.at / times) for each in trace]


def _requests(path: Path | None, workload: Workload, count: int) -> Trace:
    half = at_rate(some_requests(path, workload, *SECOND_HALVES[workload]), 1)
    return at_rate(in_turn(*[half] * (1 + count // len(half)))[:count], 1)
