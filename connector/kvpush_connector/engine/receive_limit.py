"""Bounds how much of decode's cache may wait for KV from one prefill endpoint. It does no I/O.

If that endpoint falls silent, every block that was registered with it goes into quarantine. Only decode sees all of
those, whichever routers sent them, so the bound is kept here. A request beyond it waits with no blocks.

A peer may have one prompt, however long, or a long prompt would never be served. That also keeps the promise on which
`admission` relies: some request always holds blocks on decode, and so ends.
"""

import math
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from kvpush_connector.handoff.decode import DecodeHandoff
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Peer

# Shares of the cache's blocks.
ONE_PEERS_SHARE = 1 / 4
ALL_PEERS_SHARE = 3 / 8  # since several prefill engines can be lost with one node
STARVING_SHARE = 1 / 2  # with that much in quarantine, an engine is starved


class Verdict(Enum):
    ADMIT = auto()
    WAIT = auto()
    REFUSE = auto()  # waiting would not help, so the router should serve it another way


class ReceiveLimit:
    """Good for one step. Ask it about the waiting requests in their order."""

    def __init__(self, total_blocks: int, receives: Iterable[DecodeHandoff]) -> None:
        self._total, self._waiting, self._quarantined = total_blocks, Counter[Peer](), Counter[Peer]()
        self._quarantined_at: dict[Peer, float] = {}
        self._full: set[Peer] = set()  # their later requests wait too, or short ones could keep a long one out
        for each in (each for each in receives if each.blocks is not None):
            if each.given_up_at is None:
                self._waiting[each.prefill] += count_blocks(each.blocks)
            else:
                self._quarantined[each.prefill] += count_blocks(each.blocks)
                earlier = self._quarantined_at.get(each.prefill, -math.inf)
                self._quarantined_at[each.prefill] = max(each.given_up_at, earlier)
        self._room_for_all = ALL_PEERS_SHARE * (total_blocks - self._quarantined.total()) - self._waiting.total()

    def judge(self, receive: DecodeHandoff, blocks: int) -> Verdict:
        """Says whether the request may now have that many blocks."""
        peer = receive.prefill
        room_for_peer = ONE_PEERS_SHARE * self._total - self._waiting[peer] - self._quarantined[peer]
        if peer not in self._full and blocks <= min(room_for_peer, self._room_for_all):
            return Verdict.ADMIT
        if self._waiting[peer]:
            self._full.add(peer)
            return Verdict.WAIT
        # This would be the peer's one prompt. A peer with blocks in quarantine must first show that it is alive, and
        # even then its writes may be what hangs.
        if not self._quarantined[peer]:
            return Verdict.ADMIT
        if receive.offered_at < self._quarantined_at[peer]:
            return Verdict.WAIT
        could_starve = self._quarantined.total() + blocks >= STARVING_SHARE * self._total
        return Verdict.REFUSE if could_starve else Verdict.ADMIT

    def add(self, peer: Peer, blocks: int) -> None:
        self._waiting[peer] += blocks
        self._room_for_all -= blocks
