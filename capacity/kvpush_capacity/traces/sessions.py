"""Turns agents' sessions into a trace whose prompts are messages, and share exactly the blocks that the sessions did.

A session gives each prompt as the ids of its 64-token blocks, where an id stands for all the blocks up to it. Thousands
of blocks a prompt would make a simulation crawl, so they are joined into spans. A span ends wherever a prompt ends, a
message ends, or two prompts part.
"""

import bisect
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvpush_capacity.traces.requests import Span, Trace, TracedRequest

BLOCK_TOKENS = 64
LONGEST_PAUSE_SECONDS = 300  # a longer one is cut to this, or a night's pause would make a replay last all night


@dataclass(frozen=True)
class Turn:
    blocks: Sequence[int]  # their ids, which mean nothing outside the session
    answer_tokens: int
    pause: float  # before it


@dataclass(frozen=True)
class Session:
    shared_blocks: int  # the tools and the system prompt, with which every session's first prompt begins
    turns: Sequence[Turn]


def trace_of(sessions: Sequence[Session], per_second: float, seed: int = 1) -> Trace:
    """The sessions begin at random times, at that mean rate."""
    prompts = [_with_global_ids(session, number) for number, session in enumerate(sessions)]
    tree = _PrefixTree()
    for session, blocks_of_turns in zip(sessions, prompts, strict=True):
        tree.add(blocks_of_turns[0][: _system_blocks(session)], "system")
        answer_blocks = 0
        for turn, blocks in zip(session.turns, blocks_of_turns, strict=True):
            tree.add(blocks, "user", answer_blocks)
            answer_blocks = -(-turn.answer_tokens // BLOCK_TOKENS)
    chance, trace = random.Random(seed), Trace()
    starts = sorted(chance.uniform(0, len(sessions) / per_second) for _ in sessions)
    for number, (at, session) in enumerate(zip(starts, sessions, strict=True)):
        for place, (turn, blocks) in enumerate(zip(session.turns, prompts[number], strict=True)):
            pause = min(turn.pause, LONGEST_PAUSE_SECONDS) if place else None
            prompt = BLOCK_TOKENS * len(blocks), max(1, turn.answer_tokens), tuple(tree.spans_of(blocks))
            trace.append(TracedRequest(at - starts[0], *prompt, session=f"session-{number}", pause=pause))
    return trace


def _system_blocks(session: Session) -> int:
    """The first prompt keeps at least one block for its question."""
    return min(session.shared_blocks, len(session.turns[0].blocks) - 1)


def _with_global_ids(session: Session, number: int) -> list[list[int]]:
    """Returns each turn's blocks. A block of the system prompt has its place as its id, in every session."""
    own = set[int]().union(*(turn.blocks for turn in session.turns))
    ids = dict(zip(own, itertools.count((number + 1) << 32)))
    ids |= {block: place for place, block in enumerate(session.turns[0].blocks[: _system_blocks(session)])}
    return [list(map(ids.__getitem__, turn.blocks)) for turn in session.turns]


class _PrefixTree:
    """Add every prompt before asking for any one's spans."""

    def __init__(self) -> None:
        self._seen, self._ends = set[int](), set[int]()  # the second are the blocks with which spans end
        self._roles: dict[int, str] = {}  # by the first block of a message
        self._spans: dict[int, Span] = {}  # likewise, of a span

    def add(self, blocks: Sequence[int], role: str, answer_blocks: int = 0) -> None:
        """What is new in the prompt is an answer of at most that many blocks, and then a message of that role."""
        known = bisect.bisect_left(blocks, True, key=lambda block: block not in self._seen)
        message = known + min(answer_blocks, (len(blocks) - known) // 2)
        if known < len(blocks) and not (role == "system" and known):  # a longer system prompt is still one message
            self._roles |= {blocks[known]: "assistant", blocks[message]: role}
        self._ends.update(blocks[end - 1] for end in (known, message, len(blocks)) if end)
        self._seen.update(blocks[known:])

    def spans_of(self, blocks: Sequence[int]) -> Iterator[Span]:
        start = 0
        while start < len(blocks):
            if (first := blocks[start]) not in self._spans:
                end = next(place for place in range(start, len(blocks)) if blocks[place] in self._ends) + 1
                self._spans[first] = Span(first, (end - start) * BLOCK_TOKENS, self._roles.get(first, ""))
            yield self._spans[first]
            start += self._spans[first].tokens // BLOCK_TOKENS
