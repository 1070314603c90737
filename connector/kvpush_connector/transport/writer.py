"""A prefill rank's writer: it takes the core's orders, and moves every link along without waiting for any."""

import math
from collections.abc import Callable

from kvpush_connector.handoff.messages import Outcome, Peer
from kvpush_connector.handoff.prefill import STALLED_SECONDS
from kvpush_connector.transport.agent import Agent
from kvpush_connector.transport.connections import Connections, HandshakeFailed
from kvpush_connector.transport.link import Link
from kvpush_connector.transport.rank_channel import Connect, Forget, Post, Stop, ToRank, WriteResult

SEND_QUEUE_ENTRIES = 4096  # EFA's
ANSWER_SECONDS = 4  # that a write waits for the peer's handshake
# NIXL has nothing to block on, so the writer polls. It waits this share of the time that the newest write has had,
# which times a push of any length to within that share. Once a write has had long enough, it waits a fixed time.
POLL_SHARE, POLL_SECONDS = 1 / 16, 0.001
LONGEST_POLL_SECONDS = 0.05  # while nothing moves


class Writer:
    def __init__(
        self, agent: Agent, is_computed: Callable[[int], bool], queue_entries: int = SEND_QUEUE_ENTRIES
    ) -> None:
        """`is_computed` says whether all the GPU's work for a step has ended."""
        self._agent, self._is_computed, self._queue_entries = agent, is_computed, queue_entries
        self.connections = Connections(agent, True, self._is_writing_to)
        self._links: dict[str, Link] = {}  # by engine id
        self._connect_until: dict[Link, float] = {}  # those that shake hands ahead of their writes
        self._moved_at = -math.inf  # when it last got an order, posted a slice or saw one end
        self._ordered_at = -math.inf

    def take_order(self, order: ToRank, now: float) -> None:
        self._moved_at = self._ordered_at = now
        match order:
            case Connect(peer):
                self._connect_until[self._link(peer)] = now + STALLED_SECONDS
            case Post(write, after_step):
                self._link(write.to).add(write, after_step, now)
            case Stop(handoff):
                for link in self._links.values():
                    link.stop(handoff)
            case Forget(engine_id) if engine_id in self._links:
                self._links[engine_id].forget_peer()

    @property
    def has_work(self) -> bool:
        return bool(self._connect_until) or any(link.jobs or link.in_flight for link in self._links.values())

    def needs_restart(self) -> bool:
        """Whether it can never meet another peer. Call it with the agent."""
        return self.connections.is_used_up_by(name for name, link in self._links.items() if link.is_gone)

    def patience(self, now: float) -> float:
        """Returns for how many seconds nothing but an order needs the writer."""
        if not self.has_work:
            return math.inf
        while_moving = min(POLL_SECONDS, POLL_SHARE * (now - self._ordered_at))
        return max(while_moving, min(LONGEST_POLL_SECONDS, (now - self._moved_at) / 100))

    def advance(self, now: float) -> list[WriteResult]:
        """Polls every link and posts what it can. Returns the writes that have ended."""
        self._connect_until = {link: until for link, until in self._connect_until.items() if now < until}
        busy = [link for link in self._links.values() if link.jobs or link.in_flight or link.is_gone]
        for link in busy:
            if link.poll(now):
                self._moved_at = now
        self._post_in_turn([link for link in {*busy, *self._connect_until} if self._is_connected(link, now)], busy, now)
        return [result for link in busy for result in link.take_results()]

    def take_advanced(self) -> set[str]:
        advanced: set[str] = set()
        for link in self._links.values():
            advanced |= link.advanced
            link.advanced.clear()
        return advanced

    def _is_writing_to(self, engine_id: str) -> bool:
        return (link := self._links.get(engine_id)) is not None and bool(link.jobs or link.in_flight)

    def _link(self, peer: Peer) -> Link:
        return self._links.get(peer.engine_id) or self._links.setdefault(peer.engine_id, Link(peer, self._agent))

    def _is_connected(self, link: Link, now: float) -> bool:
        name = link.peer.engine_id
        # UCX's connection stays broken after a failure, and a new one costs nothing.
        if link.is_gone or (link.has_failed and not self._agent.keeps_connections):
            if link.in_flight or not self.connections.disconnect(name, now):
                return False
            link.reset()
            if link.is_gone:
                self._connect_until.pop(link, None)
                del self._links[name]
                return False
        try:
            if self.connections.connect(link.peer, now):
                self._connect_until.pop(link, None)
                return True
        except HandshakeFailed:
            self._connect_until.pop(link, None)
            link.fail_unposted(Outcome.WRITE_FAILED, ordered_by=now)
        if failure := self.connections.silence_of(name, since=now - ANSWER_SECONDS):
            link.fail_unposted(failure, ordered_by=now - ANSWER_SECONDS)
        return False

    def _post_in_turn(self, ready: list[Link], busy: list[Link], now: float) -> None:
        held = {link: link.queue_entries(now) for link in {*ready, *busy}}
        while ready:
            link = ready.pop(0)
            room = self._queue_entries - sum(held.values()) + held[link]
            if link.post_next(room, self._queue_entries, self._is_computed, now):
                self._moved_at, held[link] = now, link.queue_entries(now)
                ready.append(link)
