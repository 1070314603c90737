"""Shakes hands with peers, without ever making the agent's owner wait for one."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from kvpush_connector.handoff.messages import Peer
from kvpush_connector.transport.agent import Agent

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
    is_added: bool = False
    answer: Future[None] | None = None
    asked_at: float = 0.0

    @property
    def is_waiting(self) -> bool:
        return self.answer is not None and not self.answer.done()


class Connections:
    def __init__(self, agent: Agent, to_write: bool, beside: "Connections | None" = None) -> None:
        """With `to_write`, a connection also waits for the peer's handshake. The first post would block without it.

        `beside` has the connections of a writer that uses the same agent.
        """
        self._agent, self._to_write, self._beside = agent, to_write, beside
        self._needs_answers = to_write and agent.keeps_connections
        self._connections: dict[str, Connection] = {}  # by engine id
        self._reconnects: dict[str, tuple[int, float]] = {}  # likewise: how many there were, and when the last was

    def connect(self, peer: Peer, now: float) -> bool:
        """Takes the handshake one step further, and says whether it is complete. After an error it starts afresh."""
        name = peer.engine_id
        if name not in self._connections:
            self._connections[name] = Connection(
                in_new_thread(lambda: self._agent.fetch_metadata(peer, self._to_write))
            )
        connection = self._connections[name]
        if not connection.is_added:
            if not connection.metadata.done() or self.is_looking_up(now):
                return False
            try:
                connection.metadata.result()()
            except Exception as error:
                del self._connections[name]
                log.warning("kvpush: the handshake with %r failed", name, exc_info=error)
                raise HandshakeFailed from error
            connection.is_added = True
        if not self._needs_answers:
            return True
        if connection.answer is None or (connection.answer.done() and connection.answer.exception()):
            connection.answer, connection.asked_at = in_new_thread(lambda: self._agent.await_handshake(name)), now
        return connection.answer.done() and not connection.answer.exception()

    def is_unanswered(self, engine_id: str) -> bool:
        """Whether the peer's side channel has answered, but its handshake has not come over the fabric."""
        return engine_id in self._connections and self._connections[engine_id].is_waiting

    def disconnect(self, engine_id: str, now: float) -> bool:
        """Removes a peer, with which no transfer may be running. Returns false if it must be tried again later."""
        if (connection := self._connections.get(engine_id)) is None:
            return True
        if connection.is_waiting or self.is_looking_up(now):
            return False
        del self._connections[engine_id]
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

    def is_looking_up(self, now: float) -> bool:
        if self._beside and self._beside.is_looking_up(now):
            return True
        return any(each.is_waiting and now < each.asked_at + LOOKUP_SECONDS for each in self._connections.values())
