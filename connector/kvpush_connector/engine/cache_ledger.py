"""Keeps the anchors of the prompts that an endpoint has cached, and its live sessions. It does no I/O.

An anchor counts as cached from its request's arrival, so that the next request which shares it follows at once. After
the request has ended, the anchor stays until a sweep finds its block gone. Blocks go by their content's hashes.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvpush_connector.cache_report import LIVE_SECONDS, MOST_ANCHORS, CacheReport
from kvpush_connector.handoff.messages import Anchors
from kvpush_connector.load_report import Sessions

SWEEP_SECONDS = 1
USUAL_PAUSE_SECONDS = 30  # after which a session counts as half as likely to go on
MOST_SESSIONS = 4096
MOST_CACHES = 4  # that the sessions' lists of blocks may add up to. Sessions that share a long prefix each list it

Block = TypeVar("Block", bound=Hashable)


@dataclass(slots=True)
class Entry(Generic[Block]):
    block: Block
    owner: int | None  # the one conversation that has used it, or None if it is shared
    users: int = 0  # requests that have not ended


@dataclass(slots=True)
class Session(Generic[Block]):
    """A conversation's latest request."""

    anchors: Anchors
    blocks: Sequence[Block]  # grows with its answer
    prompt_tokens: int
    own_tokens: int  # those of the prompt that no other conversation shares
    used_at: float
    users: int = 0


class CacheLedger(Generic[Block]):
    def __init__(self, cache_tokens: int, block_tokens: int, is_cached: Callable[[Block], bool]) -> None:
        self._cache_tokens, self._block_tokens, self._is_cached = cache_tokens, block_tokens, is_cached
        self._entries: dict[int, Entry[Block]] = {}  # by anchor. Like the next, the least recently used comes first
        self.sessions: dict[int, Session[Block]] = {}  # by conversation
        self._open: dict[str, tuple[Anchors, list[Entry[Block]]]] = {}  # by request id
        self._changed, self._version = deque[int](maxlen=MOST_ANCHORS), 1
        self._swept_at, self._may_have_evicted = -math.inf, False
        self._listed_tokens, self._live = 0, Sessions()

    def request_arrived(
        self, request_id: str, anchors: Anchors, blocks: Sequence[Block], tokens: int, now: float
    ) -> None:
        entries, conversation = [], anchors.conversation
        for anchor, place in self._places(anchors, tokens, len(blocks)):
            if (entry := self._entries.pop(anchor, None)) is None:
                entry = Entry(blocks[place], conversation)
                self._note_change(anchor)
            entry.block, entry.users = blocks[place], entry.users + 1
            entry.owner = conversation if entry.owner == conversation else None
            self._entries[anchor] = entry
            entries.append(entry)
        self._open[request_id] = anchors, entries
        while len(self._entries) > MOST_ANCHORS:
            self._drop(next(iter(self._entries)))
        if conversation is not None and entries:
            earlier = self.forget_session(conversation)
            session = Session(anchors, blocks, tokens, 0, now, 1 + (earlier.users if earlier else 0))
            session.own_tokens = max(0, tokens - self._block_tokens * self._first_own_block(session))
            self.sessions[conversation], self._listed_tokens = session, self._listed_tokens + tokens
            self._forget_old_sessions(now)

    def request_ended(self, request_id: str, now: float) -> None:
        self._may_have_evicted = True
        anchors, entries = self._open.pop(request_id, (None, ()))
        for entry in entries:
            entry.users -= 1
        if anchors and anchors.conversation is not None and (session := self.sessions.pop(anchors.conversation, None)):
            session.users, session.used_at = max(0, session.users - 1), now
            self.sessions[anchors.conversation] = session

    def give_up(self, conversation: int) -> Sequence[Block]:
        """Forgets a session that now lives elsewhere. Returns the blocks that no other conversation needs."""
        if (session := self.sessions.get(conversation)) is None or session.users:
            return ()
        first = self._first_own_block(session)
        self.forget_session(conversation)
        if session.own_tokens < session.prompt_tokens - self._block_tokens * self._places_of(session)[0][1]:
            first = self._past_all_shared_blocks(session.blocks, first)
        for anchor in [anchor for anchor, entry in self._entries.items() if entry.owner == conversation]:
            self._drop(anchor)
        return session.blocks[first:]

    def forget_session(self, conversation: int) -> Session[Block] | None:
        if session := self.sessions.pop(conversation, None):
            self._listed_tokens -= session.prompt_tokens
        return session

    def has(self, session: Session[Block]) -> bool:
        """Whether any of the session's own part is still cached."""
        first = self._first_own_block(session)
        return first < len(session.blocks) and self._is_cached(session.blocks[first])

    def live_sessions(self, now: float) -> Sessions:
        self._sweep(now)
        return self._live

    def report(self, since_version: int, now: float) -> CacheReport:
        self._sweep(now)
        count = self._version - since_version
        is_whole = not 0 <= count <= len(self._changed)
        changed = self._entries if is_whole else dict.fromkeys(itertools.islice(reversed(self._changed), count))
        return CacheReport(
            self._version,
            is_whole,
            tuple(anchor for anchor in changed if anchor in self._entries),
            tuple(anchor for anchor in changed if anchor not in self._entries),
        )

    def _sweep(self, now: float) -> None:
        if now < self._swept_at + SWEEP_SECONDS:
            return
        self._forget_old_sessions(now)
        if self._open or self._may_have_evicted:
            is_cached = self._is_cached
            for anchor in [anchor for anchor, it in self._entries.items() if not (it.users or is_cached(it.block))]:
                self._drop(anchor)
        self._live, self._swept_at, self._may_have_evicted = self._count_live(now), now, False

    def _count_live(self, now: float) -> Sessions:
        """A first request is as likely to have a second as the conversations here are to have had one."""
        if not (followed := [each for each in self.sessions.values() if each.anchors.is_follow_up]):
            return Sessions()
        likely, for_a_first = 0.0, len(followed) / len(self.sessions)
        for each in self.sessions.values():
            chance = 1 if each.users else 1 / (1 + (now - each.used_at) / USUAL_PAUSE_SECONDS)
            likely += each.own_tokens * chance * (1 if each.anchors.is_follow_up else for_a_first)
        return Sessions(sum(each.own_tokens for each in followed), round(likely))

    def _forget_old_sessions(self, now: float) -> None:
        while self.sessions:
            conversation, oldest = next(iter(self.sessions.items()))
            is_too_much = len(self.sessions) > MOST_SESSIONS or self._listed_tokens > MOST_CACHES * self._cache_tokens
            if not is_too_much and (oldest.users or now < oldest.used_at + LIVE_SECONDS):
                return
            self.forget_session(conversation)

    def _places(self, anchors: Anchors, tokens: int, blocks: int) -> list[tuple[int, int]]:
        """Each anchor with the last whole block before it. Tokens are taken to be spread evenly over the bytes."""
        ends = (min(blocks, tokens * end // anchors.size // self._block_tokens) for end in anchors.ends)
        return [(anchor, end - 1) for anchor, end in zip(anchors.hashes, ends, strict=False) if end]

    def _first_own_block(self, session: Session[Block]) -> int:
        """The blocks between the last shared anchor and the next may be shared too."""
        first = len(session.blocks)
        for anchor, place in reversed(self._places_of(session)):
            if (entry := self._entries.get(anchor)) and entry.owner != session.anchors.conversation:
                break
            first = place
        return first

    def _places_of(self, session: Session[Block]) -> list[tuple[int, int]]:
        return self._places(session.anchors, session.prompt_tokens, len(session.blocks))

    def _past_all_shared_blocks(self, blocks: Sequence[Block], first: int) -> int:
        """An anchor's place is only an estimate. Evicting one shared block would cost each session all that follows."""
        for other in (each.blocks for each in self.sessions.values()):
            while first < min(len(blocks), len(other)) and blocks[first] == other[first]:
                first += 1
        return first

    def _drop(self, anchor: int) -> None:
        del self._entries[anchor]
        self._note_change(anchor)

    def _note_change(self, anchor: int) -> None:
        self._changed.append(anchor)
        self._version += 1
