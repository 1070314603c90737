"""Shakes hands with peers, without ever making the agent's owner wait for one.

A connection is made in these steps. Only a writer on LIBFABRIC takes the last two.

1. The peer's metadata is fetched from its side channel, in a thread of its own.
2. The peer is added to the agent.
3. NIXL's handshake is awaited, in another thread. The first post would block without it.
4. One small read from each of the peer's ranks is awaited (`first_reads`).
"""

import logging
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from kvpush_connector.handoff.messages import Outcome, Peer
from kvpush_connector.transport.agent import Agent
from kvpush_connector.transport.first_reads import MOST_UNANSWERED, FirstReads

log = logging.getLogger("vllm.kvpush")

# NIXL looks a peer up as it begins to wait for that peer's handshake. No peer is added or removed meanwhile.
LOOKUP_SECONDS = 0.25
FIRST_RECONNECT_SECONDS = 10  # before a second one; each later one waits twice as long
SLOTS_FOR_RECONNECTS = 192  # of NIXL's 255. The rest are kept for new peers

T = TypeVar("T")


class HandshakeFailed(Exception):
    pass


def in_new_thread(call: Callable[[], T]) -> Future[T]:
    """Runs a call in a daemon thread. In a thread pool, peers that hang would fill it and block the process's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvpush-handshake", daemon=True).start()
    return future


@dataclass
class Connection:
    metadata: Future[Callable[[], None]]
    added_at: float = math.inf
    answer: Future[None] | None = None
    asked_at: float = 0.0
    first_reads: FirstReads | None = None
    is_complete: bool = False

    @property
    def is_added(self) -> bool:
        return self.added_at < math.inf

    @property
    def is_waiting(self) -> bool:
        return self.answer is not None and not self.answer.done()

    def is_busy(self) -> bool:
        return self.is_waiting or bool(self.first_reads and self.first_reads.is_running())


class Connections:
    """Those of one direction. The agent meets each peer once, whichever ways the KV goes."""

    def __init__(
        self, agent: Agent, to_write: bool, is_in_use: Callable[[str], bool], beside: "Connections | None" = None
    ) -> None:
        """`beside` has those of the other direction. `is_in_use` says whether KV is on its way, by engine id."""
        self.is_in_use = is_in_use
        self.beside: Connections | None = beside
        if beside:
            beside.beside = self
        self._agent, self._to_write = agent, to_write
        self._needs_answers = to_write and agent.keeps_connections
        self.by_engine: dict[str, Connection] = {}  # by engine id
        self._reconnects: dict[str, tuple[int, float]] = {}  # likewise: how many there were, and when the last was

    def connect(self, peer: Peer, now: float) -> bool:
        """Takes the handshake one step further, and says whether it is complete. After an error it tries again."""
        name = peer.engine_id
        if name not in self.by_engine:
            self.by_engine[name] = Connection(in_new_thread(lambda: self._agent.fetch_metadata(peer, self._to_write)))
        connection = self.by_engine[name]
        if connection.is_complete:
            return True
        if not connection.is_added:
            if not connection.metadata.done() or self.is_looking_up(now):
                return False
            try:
                connection.metadata.result()()
            except Exception as error:
                del self.by_engine[name]
                log.warning("kvpush: the handshake with %r failed", name, exc_info=error)
                raise HandshakeFailed from error
            connection.added_at = now
        connection.is_complete = not self._needs_answers or (
            self._has_answered(name, connection, now) and self._has_read(name, connection, now)
        )
        return connection.is_complete

    def is_connected(self, engine_id: str) -> bool:
        """Any thread may ask."""
        connection = self.by_engine.get(engine_id)
        return connection is not None and connection.is_complete

    def silence_of(self, engine_id: str, since: float) -> Outcome | None:
        """Says how a write fails that this unfinished connection keeps waiting, if the peer was added before `since`.

        `UNREACHABLE` has decode shake hands again, which costs a peer slot, and helps only if NIXL's was lost.
        """
        connection = self.by_engine.get(engine_id)
        if connection is None or connection.added_at > since:
            return None
        return Outcome.UNREACHABLE if connection.is_waiting else Outcome.WRITE_FAILED

    def disconnect(self, engine_id: str, now: float) -> bool:
        """Closes a connection, on which no transfer may be running. Returns false if it must be tried again later.

        The peer is removed from the agent too, unless the other direction is using it.
        """
        if (connection := self.by_engine.get(engine_id)) is None:
            return True
        if connection.is_busy() or self.is_looking_up(now):
            return False
        del self.by_engine[engine_id]
        if (beside := self.beside) and (other := beside.by_engine.get(engine_id)) and other.is_added:
            if other.is_busy() or beside.is_in_use(engine_id):
                return True
            del beside.by_engine[engine_id]
            connection = other
        if connection.is_added:
            self._agent.remove_peer(engine_id)
        return True

    def may_reconnect(self, engine_id: str, now: float) -> bool:
        """Says whether a reconnect is allowed now, and counts it if so.

        Each takes a peer slot for good, so the pause doubles: a link that stays broken for a day uses 14.
        """
        count, last = self._reconnects.get(engine_id, (0, 0.0))
        is_due = not count or now >= last + FIRST_RECONNECT_SECONDS * 2 ** (count - 1)
        if not is_due or self._agent.peer_slots_used >= SLOTS_FOR_RECONNECTS:
            return False
        self._reconnects[engine_id] = count + 1, now
        return True

    def is_used_up_by(self, gone: Iterable[str]) -> bool:
        """Whether no new peer can be met, mostly because of reads from these peers, which will never answer."""
        return self._unanswered(self.by_engine) >= MOST_UNANSWERED and 2 * self._unanswered(gone) > MOST_UNANSWERED

    def is_looking_up(self, now: float) -> bool:
        both = [*self.by_engine.values(), *(self.beside.by_engine.values() if self.beside else ())]
        return any(each.is_waiting and now < each.asked_at + LOOKUP_SECONDS for each in both)

    def _has_answered(self, name: str, connection: Connection, now: float) -> bool:
        if connection.answer is None or (connection.answer.done() and connection.answer.exception()):
            connection.answer, connection.asked_at = in_new_thread(lambda: self._agent.await_handshake(name)), now
        return connection.answer.done() and not connection.answer.exception()

    def _has_read(self, name: str, connection: Connection, now: float) -> bool:
        connection.first_reads = connection.first_reads or FirstReads(self._agent.first_reads(name))
        try:
            return connection.first_reads.advance(self._unanswered(self.by_engine), now)
        except Exception as error:
            log.warning("kvpush: a first read from %r failed: %r", name, error)
            raise HandshakeFailed from error

    def _unanswered(self, engine_ids: Iterable[str]) -> int:
        connections = filter(None, map(self.by_engine.get, engine_ids))
        return sum(each.first_reads.count_unanswered() for each in connections if each.first_reads)
