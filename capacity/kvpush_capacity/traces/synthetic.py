"""Made-up loads with about the shapes of the public ones, for when no file is given."""

import math
import random
from enum import StrEnum

from kvpush_capacity.traces.requests import Trace, TracedRequest
from kvpush_capacity.traces.sessions import BLOCK_TOKENS, Session, Turn


class Workload(StrEnum):
    CHAT = "chat"
    CODE = "code"


# Each pair below is a median, and the spread of the logarithm. They are chosen by eye.
# Prompts, answers, and the gaps' coefficient of variation, after Azure's LLM inference traces of 2023 (CC BY 4.0).
SHAPES = {Workload.CHAT: ((1000, 0.75), (160, 0.85), 1.0), Workload.CODE: ((1500, 1.0), (14, 1.0), 2.0)}
# After the coding agents' sessions of kv-cache-tester, by Callan Fox at WEKA (Apache-2.0).
SYSTEM_TOKENS = 15_000
FIRST_QUESTION, NEW_TOKENS, ANSWER, PAUSE, TURNS = (35_000, 0.7), (1000, 1.3), (240, 0.8), (16, 1.4), (26, 1.0)


def synthetic_trace(workload: Workload, count: int, seed: int = 1) -> Trace:
    """Makes one of about a request a second."""
    chance, (prompts, answers, burstiness), at, trace = random.Random(seed), SHAPES[workload], 0.0, Trace()
    for _ in range(count):
        trace.append(TracedRequest(at, _draw(chance, prompts), _draw(chance, answers)))
        at += chance.gammavariate(1 / burstiness**2, burstiness**2)
    return trace


def synthetic_sessions(count: int, seed: int = 1) -> list[Session]:
    chance, sessions = random.Random(seed), []
    for _ in range(count):
        blocks, turns = (SYSTEM_TOKENS + _draw(chance, FIRST_QUESTION)) // BLOCK_TOKENS, []
        for _ in range(_draw(chance, TURNS)):
            turns.append(Turn(range(blocks), _draw(chance, ANSWER), _draw(chance, PAUSE)))
            blocks += 2 + _draw(chance, NEW_TOKENS) // BLOCK_TOKENS  # at least an answer and a question
        sessions.append(Session(SYSTEM_TOKENS // BLOCK_TOKENS, turns))
    return sessions


def _draw(chance: random.Random, shape: tuple[float, float]) -> int:
    return max(1, round(chance.lognormvariate(math.log(shape[0]), shape[1])))
