"""The engine core's one port. It serves vLLM's handshake, peers' handoff messages, and its own API server's commands.

It stands in for vLLM's listener, which one malformed message ends for good. It runs in a thread of its own, so an idle
or busy engine still hears a cancel.
"""

import logging
import threading
import time
from collections.abc import Mapping
from typing import Protocol

import msgspec
import zmq

from kvpush_connector.control import COMMAND, Command, CoreStatus, address
from kvpush_connector.handoff.messages import Envelope
from kvpush_connector.secure_sockets import secure

log = logging.getLogger("vllm.kvpush")

ENVELOPE = b"kvpush/1"
TICK_SECONDS = 0.5
IDLE_SOCKET_SECONDS = 300
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_SOCKETS = 768  # ZeroMQ allows 1,023


class Listener(Protocol):
    def on_envelope(self, envelope: Envelope) -> None: ...
    def on_command(self, command: Command) -> CoreStatus: ...
    def on_tick(self) -> None: ...


class SideChannel:
    def __init__(self, host: str, port: int) -> None:
        self._context = zmq.Context()
        self._inbox = self._socket(zmq.ROUTER, host)
        self._inbox.bind(address(host, port))
        self._outboxes: dict[str, tuple[zmq.Socket[bytes], float]] = {}  # the least recently used first
        self._sending = threading.Lock()

    def send(self, envelope: Envelope) -> None:
        """Sends from any thread. It never blocks or raises, because the protocol repeats what is lost."""
        to = address(envelope.to.host, envelope.to.port)
        with self._sending:
            try:
                socket = self._outboxes.pop(to)[0] if to in self._outboxes else self._connect(to, envelope.to.host)
                self._outboxes[to] = socket, time.monotonic()
                socket.send_multipart([ENVELOPE, msgspec.msgpack.encode(envelope)], zmq.NOBLOCK)
            except zmq.ZMQError as error:
                log.debug("kvpush: a message to %s was dropped: %s", to, error)

    def serve(self, listener: Listener, handshakes: Mapping[tuple[int, int], bytes], stop: threading.Event) -> None:
        next_tick = time.monotonic()
        while not stop.is_set():
            try:
                if self._inbox.poll(int(max(0.0, next_tick - time.monotonic()) * 1000) + 1):
                    self._handle(listener, handshakes, self._inbox.recv_multipart())
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    listener.on_tick()
                    self._close_idle_sockets()
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                log.warning("kvpush: ignored a malformed side-channel message: %.200r", error)
            except Exception:
                log.exception("kvpush: the side channel hit an error, and goes on")
        with self._sending:
            self._context.destroy(linger=100)

    def _handle(self, listener: Listener, handshakes: Mapping[tuple[int, int], bytes], frames: list[bytes]) -> None:
        caller, kind, payload = frames
        if kind == ENVELOPE:
            listener.on_envelope(msgspec.msgpack.decode(payload, type=Envelope))
        elif kind == COMMAND:
            status = listener.on_command(msgspec.msgpack.decode(payload, type=Command))
            self._inbox.send_multipart([caller, msgspec.msgpack.encode(status)])
        else:
            _, stage, rank = msgspec.msgpack.decode(payload, type=tuple[bytes, int, int])
            # An unknown rank gets an empty answer, so that the caller fails at once and not after a timeout.
            clock = msgspec.msgpack.encode(time.perf_counter())
            self._inbox.send_multipart([caller, b"", handshakes.get((stage, rank), b""), clock])

    def _socket(self, kind: int, host: str) -> "zmq.Socket[bytes]":
        socket = self._context.socket(kind)
        socket.ipv6, socket.linger, socket.maxmsgsize = ":" in host, 0, MAX_MESSAGE_BYTES
        # Drop a silent connection soon. Otherwise TCP's backoff keeps a link quiet long after it has healed.
        socket.heartbeat_ivl, socket.heartbeat_timeout, socket.connect_timeout = 1000, 3000, 1000
        socket.reconnect_ivl_max = 500
        secure(socket, is_server=kind == zmq.ROUTER)
        return socket

    def _connect(self, to: str, host: str) -> "zmq.Socket[bytes]":
        socket = self._socket(zmq.DEALER, host)
        try:
            socket.connect(to)
        except zmq.ZMQError:
            socket.close()
            raise
        return socket

    def _close_idle_sockets(self) -> None:
        with self._sending:
            for to, (socket, used) in list(self._outboxes.items()):
                if len(self._outboxes) <= MAX_SOCKETS and time.monotonic() - used < IDLE_SOCKET_SECONDS:
                    break
                del self._outboxes[to]
                socket.close()
