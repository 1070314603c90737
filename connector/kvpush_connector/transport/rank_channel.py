"""How prefill's engine core and its ranks' writers talk, beside the engine's steps."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import zmq

from kvpush_connector.contract import RankIndex, Span
from kvpush_connector.control import address
from kvpush_connector.handoff.effects import Write
from kvpush_connector.handoff.messages import Outcome, Peer
from kvpush_connector.secure_sockets import secure

SHORTEST_SLEEP_SECONDS = 1e-4  # a shorter one would take as long all the same, which is a whole probe on EFA


class Connect(msgspec.Struct, tag=True):
    """Shake hands now, so that a first handshake overlaps the prefill."""

    peer: Peer


class Post(msgspec.Struct, tag=True):
    write: Write
    after_step: int | None = None  # wait until this step's drafter has ended too


class Stop(msgspec.Struct, tag=True):
    """Post no more of this handoff's writes."""

    handoff: str


class Forget(msgspec.Struct, tag=True):
    """Forget this peer, because its process is gone."""

    engine_id: str


class WriteResult(msgspec.Struct, tag=True):
    """The end of a write: no part of it is running, and none will start.

    With no failure, all of it has landed, except what `Stop` dropped.
    """

    handoff: str
    number: int
    failure: Outcome | None = None
    seconds: float = 0.0  # that the link spent on it, and not on writes ahead of it
    size: int = 0
    blocks: tuple[int, ...] = ()  # how many landed, in each group
    is_first: bool = False  # on its connection
    descriptors: int = 0
    post_seconds: float = 0.0

    @staticmethod
    def of_all_ranks(results: Sequence["WriteResult"]) -> "WriteResult":
        return msgspec.structs.replace(
            max(results, key=lambda result: result.seconds),
            failure=next((result.failure for result in results if result.failure), None),
            size=sum(result.size for result in results),
        )


class Heartbeat(msgspec.Struct, tag=True):
    """A rank's writer is alive."""

    rank: RankIndex
    advanced: set[str]  # the handoffs that have made progress since the last heartbeat
    needs_restart: bool = False


ToRank = Connect | Post | Stop | Forget
FromRank = WriteResult | Heartbeat


@dataclass(frozen=True)
class Addresses:
    """Where the core and each rank listen: on local sockets, or over TCP if the endpoint spans pods."""

    engine_id: str
    ranks: int
    span: Span | None = None

    def of(self, rank: int | None) -> str:
        """Takes None for the core, which is in the first pod."""
        number = 0 if rank is None else 1 + rank
        if self.span:
            pod = (rank or 0) * len(self.span.addresses) // self.ranks
            return address(self.span.addresses[pod], self.span.first_port + number)
        # An abstract socket's name is short, and leaves no file behind.
        return f"ipc://@kvpush-{hashlib.sha256(self.engine_id.encode()).hexdigest()[:24]}-{number}"


class CoreEnd:
    """The engine core's end of the channel. One thread may receive while another sends."""

    def __init__(self, addresses: Addresses) -> None:
        self._context, self._decoder = zmq.Context(), msgspec.msgpack.Decoder(FromRank)
        self._inbox = _open(self._context, zmq.PULL, addresses.of(None))
        self._outboxes = [_open(self._context, zmq.PUSH, addresses.of(rank)) for rank in range(addresses.ranks)]

    def send(self, order: ToRank) -> None:
        encoded = msgspec.msgpack.encode(order)
        for outbox in self._outboxes:
            outbox.send(encoded)

    def receive(self) -> FromRank:
        report: FromRank = self._decoder.decode(self._inbox.recv())
        return report


class RankEnd:
    def __init__(self, addresses: Addresses, rank: RankIndex) -> None:
        self._context, self._decoder = zmq.Context(), msgspec.msgpack.Decoder(ToRank)
        self._inbox = _open(self._context, zmq.PULL, addresses.of(rank))
        self._outbox = _open(self._context, zmq.PUSH, addresses.of(None))

    def send(self, report: FromRank) -> None:
        self._outbox.send(msgspec.msgpack.encode(report))

    def receive(self, patience_seconds: float) -> ToRank | None:
        """Returns the next order, if one comes within that time."""
        if self._inbox.poll(int(patience_seconds * 1000)):
            order: ToRank = self._decoder.decode(self._inbox.recv())
            return order
        if SHORTEST_SLEEP_SECONDS <= patience_seconds < 0.001:
            time.sleep(patience_seconds)  # ZeroMQ cannot wait for so short a time
        return None

    def close(self) -> None:
        self._context.destroy()


def _open(context: "zmq.Context[zmq.Socket[bytes]]", kind: int, where: str) -> "zmq.Socket[bytes]":
    """Opens a socket with no queue limit. A sender may then start before its receiver, and lose nothing."""
    socket = context.socket(kind)
    socket.linger, socket.hwm, socket.ipv6 = 0, 0, "[" in where
    if where.startswith("tcp://"):
        secure(socket, is_server=kind == zmq.PULL)
    (socket.bind if kind == zmq.PULL else socket.connect)(where)
    return socket
