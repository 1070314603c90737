"""Keeps the time of prefill's latest large push to each peer, which routers get with each answer. It does no I/O."""

import itertools
from collections import Counter

from kvpush_connector.contract import PushKind, endpoint_name
from kvpush_connector.metrics import PushRecord
from kvpush_connector.transfer_params import PushTime

FRESH_SECONDS = 10


class PushTimes:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._latest: dict[str, tuple[float, PushTime]] = {}  # by engine id, with when it ended
        self._running: dict[int, tuple[str, int, float]] = {}  # each write's peer, tokens and start, oldest first
        self._landed_at: dict[str, float] = {}  # when a write to each peer last landed

    def write_began(self, number: int, peer: str, tokens: int, now: float) -> None:
        self._running[number] = peer, tokens, now

    def write_ended(self, number: int, has_landed: bool, now: float) -> None:
        peer, _, _ = self._running.pop(number)
        if has_landed:
            self._landed_at[peer] = now

    def push_ended(self, push: PushRecord, now: float) -> None:
        if push.succeeded and push.seconds > 0 and PushKind.of(push.tokens, not push.is_first) is PushKind.LARGE:
            name = endpoint_name(push.peer_engine_id)
            self._latest[push.peer_engine_id] = now, PushTime(name, push.tokens, push.seconds, next(self._numbers))

    def forget(self, peer: str) -> None:
        self._latest.pop(peer, None)
        self._landed_at.pop(peer, None)

    def report(self, now: float) -> list[PushTime]:
        """Lists the pushes that have just ended, and then what is running on each link.

        The link has been busy with the running writes since they began or another landed, and has yet to finish any.
        So that time, over all their tokens, is less than what they will take. A link on which nothing has landed is
        left out, because it may be shaking hands.
        """
        self._latest = {peer: each for peer, each in self._latest.items() if now < each[0] + FRESH_SECONDS}
        tokens_to: Counter[str] = Counter()
        busy_since: dict[str, float] = {}
        for peer, tokens, began in self._running.values():
            if peer in self._landed_at and began > now - FRESH_SECONDS:  # an older one may be lost, and never end
                tokens_to[peer] += tokens
                busy_since.setdefault(peer, max(began, self._landed_at[peer]))
        return [push for _, push in self._latest.values()] + [
            PushTime(endpoint_name(peer), tokens_to[peer], now - since, 0)
            for peer, since in busy_since.items()
            if now > since and PushKind.of(tokens_to[peer], has_met=True) is PushKind.LARGE
        ]
