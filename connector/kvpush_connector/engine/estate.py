"""Hands a draining endpoint's live sessions to its heirs, and says for how long the endpoint must stay. No I/O.

Routers name the heirs, since they know the fleet. They also take running streams elsewhere, whose new endpoints then
ask for the KV. So the endpoint stays until nobody has asked for anything for a moment.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvpush_connector.cache_report import Heir
from kvpush_connector.engine.cache_ledger import CacheLedger
from kvpush_connector.handoff.effects import Send
from kvpush_connector.handoff.messages import Bequest, Peer
from kvpush_connector.handoff.moves import new_move_id

HEIRS_SECONDS = 3  # for which it waits for a router to name them
HEIRS_KEPT_SECONDS = 60  # a router names them when a pod is deleted, which may be long before the pod drains
NAMED_AGAIN_SECONDS = 3  # within which each router names an heir again, unless that has left or filled up
QUIET_SECONDS = 3
SETTLED_SECONDS = 1  # after a session's last request. Until then, its stream may be on its way to another endpoint
REPEATS = 20  # of each bequest, a tick apart, until its heir answers. That waits for the heir's step to end
AT_ONCE = 16  # bequests that await an answer, or are being written
BESIDE_STREAMS = 2  # the same, while streams may want the link. Their clients are waiting


@dataclass
class Offered:
    send: Send
    conversation: int
    repeats_left: int = REPEATS


class Estate:
    def __init__(self, ledger: CacheLedger[bytes]) -> None:
        self._ledger = ledger
        self._room: dict[Peer, int] | None = None  # of each heir. None while no router has named one
        self._named_at: dict[Peer, float] = {}
        self._active_at = -math.inf
        self._draining_since: float | None = None
        self._offered: dict[str, Offered] = {}  # by handoff
        self._settled: set[int] = set()  # the conversations that have been dealt with
        self._has_begun = False

    def name_heirs(self, heirs: Sequence[Heir], now: float) -> None:
        """Adds to what the other routers have named, since one that has just started may know few heirs, or none.

        Once sessions have gone out, only this endpoint knows what room is left.
        """
        if not self._has_begun:
            self._room = (self._room or {}) | {heir.peer: heir.room_tokens for heir in heirs}
            self._named_at |= {heir.peer: now for heir in heirs}
            self._forget_heirs_named_before(now - NAMED_AGAIN_SECONDS)

    def drain_began(self, now: float) -> None:
        if self._draining_since is None:
            self._draining_since = now
            self._forget_heirs_named_before(now - HEIRS_KEPT_SECONDS)

    def asked(self, handoff: str, now: float) -> None:
        self._offered.pop(handoff, None)
        self._active_at = now

    def request_ended(self, now: float) -> None:
        if self._draining_since is not None:
            self._active_at = now

    def bequests(self, loans: int, now: float) -> list[Send]:
        """Returns what to send now. The latest sessions go first, and follow-ups before conversations of one turn."""
        if self._draining_since is None or not self._room:
            return []
        sends, has_streams = [], any(each.users for each in self._ledger.sessions.values())
        sessions = [each for each in reversed(self._ledger.sessions.items()) if each[0] not in self._settled]
        for conversation, session in sorted(sessions, key=lambda each: not each[1].anchors.is_follow_up):
            if loans + len(self._offered) >= (BESIDE_STREAMS if has_streams else AT_ONCE):
                break
            if session.users or now < session.used_at + SETTLED_SECONDS:
                continue
            self._settled.add(conversation)
            self._has_begun = True
            heir = max(self._room, key=self._room.__getitem__)
            if session.own_tokens <= self._room[heir] and self._ledger.has(session):
                self._room[heir] -= session.own_tokens
                bequest = Bequest(new_move_id(), tuple(session.blocks), session.anchors, session.prompt_tokens)
                self._offered[bequest.handoff] = Offered(Send(heir, bequest), conversation)
                sends.append(Send(heir, bequest))
        return sends

    def repeats(self) -> list[Send]:
        """Call it on each tick. An heir that never answers gets no more, and its sessions are offered to the others."""
        for handoff, offered in list(self._offered.items()):
            offered.repeats_left -= 1
            if offered.repeats_left < 0 and self._room is not None:
                self._settled.discard(self._offered.pop(handoff).conversation)
                self._room.pop(offered.send.to, None)
        return [each.send for each in self._offered.values()]

    def must_stay(self, now: float) -> bool:
        if self._draining_since is None or not (self._ledger.sessions or now < self._active_at + QUIET_SECONDS):
            return False
        if self._room is None:
            return now < self._draining_since + HEIRS_SECONDS
        is_left = not self._settled.issuperset(self._ledger.sessions)
        return bool(self._room) and (is_left or bool(self._offered) or now < self._active_at + QUIET_SECONDS)

    def _forget_heirs_named_before(self, time: float) -> None:
        self._named_at = {heir: named_at for heir, named_at in self._named_at.items() if named_at >= time}
        self._room = {heir: room for heir, room in (self._room or {}).items() if heir in self._named_at} or None
