"""One rank that receives: it gets ready for writes, and counts their notifications. It runs within the model's steps.

Adding or removing a peer takes tens of milliseconds, which every stream would feel. So each is done in a new thread.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from kvpush_connector.engine.steps import LINGER_SECONDS, POLL_SECONDS, StepOrders, StepReport
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Peer
from kvpush_connector.transport.connections import Connections, in_new_thread
from kvpush_connector.vllm_adapter.protocols import GpuEvent, TransferResults

if TYPE_CHECKING:
    from kvpush_connector.vllm_adapter.rank import Rank

log = logging.getLogger("vllm.kvpush")

AGENT_WAIT_SECONDS = 0.002  # for another thread. After that it is left to the next step, so that streams go on
CONNECT_POLL_SECONDS = 0.005


@dataclass
class Incoming:
    prefill: Peer
    blocks_left: int  # once it is armed, each counts once for every prefill rank, of any stage, that writes to this one
    blocks_are_free: GpuEvent | None  # set if a drafter or the offload tier may still be using them
    is_armed: bool = False
    is_unreachable: bool = False


class DecodeWorker:
    def __init__(self, rank: "Rank", writers_connections: Connections | None, takes_legs: bool = True) -> None:
        """Without `takes_legs` it receives only moves, and leaves the agent alone in between."""
        self._rank, self._takes_legs = rank, takes_legs
        self._connections = Connections(rank, False, self._is_receiving_from, beside=writers_connections)
        self._moves: set[str] = set()  # those of the next that are moves
        self._incoming: dict[str, Incoming] = {}  # by request id, until it is reported
        self._failed: set[str] = set()
        self._to_disconnect: set[str] = set()  # engine ids
        self._changing: dict[str, Future[None]] = {}  # likewise, those that a thread is connecting or disconnecting
        self._report = StepReport()
        self._linger_until = 0.0

    def begin_step(self, orders: StepOrders) -> None:
        now = time.monotonic()
        receives = orders.receive | orders.move
        mark = self._rank.mark_gpu_work() if receives and self._rank.gpu_may_still_use_free_blocks else None
        self._moves.update(orders.move)
        for request_id, (prefill, blocks) in receives.items():
            self._incoming[request_id] = Incoming(prefill, count_blocks(blocks), mark)
        self._to_disconnect.update(orders.gone)
        self._to_disconnect.update(name for name in orders.reconnect if self._connections.may_reconnect(name, now))
        self._linger_until = now + LINGER_SECONDS if orders.may_linger else 0.0
        self._failed.update(orders.refuse)
        # One that is not incoming any more has landed here, and was reported already.
        self._failed.update(request_id for request_id in orders.fail if self._incoming.pop(request_id, None))

    def transfer_results(self) -> TransferResults:
        is_needed = self._takes_legs or self._incoming or self._changing or self._to_disconnect
        landed = self._poll() if is_needed else set()
        while self._incoming and not landed and not self._report.armed and time.monotonic() < self._linger_until:
            time.sleep(POLL_SECONDS)
            landed = self._poll()
        failed, self._failed = self._failed, set()
        moves = self._moves & (landed | failed)
        self._moves -= moves
        self._report.moved += landed & moves
        return self._rank.report_receives(landed - moves, failed - moves)

    def take_report(self) -> StepReport | None:
        if not (self._report.armed or self._report.unreachable or self._report.moved):
            return None
        report, self._report = self._report, StepReport()
        return report

    def _is_receiving_from(self, engine_id: str) -> bool:
        """The writer's thread asks."""
        return any(incoming.prefill.engine_id == engine_id for incoming in list(self._incoming.values()))

    def _poll(self) -> set[str]:
        """Moves every receive along. Returns the requests whose last blocks have landed."""
        self._finish_changes()
        self._disconnect()
        self._arm()
        if not self._rank.agent_lock.acquire(timeout=AGENT_WAIT_SECONDS):
            return set()
        try:
            return self._read_notifications()
        finally:
            self._rank.agent_lock.release()

    def _finish_changes(self) -> None:
        """Reports each request whose handshake has failed. It stays incoming until the scheduler fails it."""
        for name in [name for name, change in self._changing.items() if change.done()]:
            if self._changing.pop(name).exception():
                for request_id, incoming in self._incoming.items():
                    if incoming.prefill.engine_id == name and not incoming.is_armed:
                        incoming.is_unreachable = True
                        self._report.unreachable.append(request_id)

    def _disconnect(self) -> None:
        """Closes the connections that are to be closed, once no write uses them. The next request shakes hands anew."""
        if self._to_disconnect:
            in_use = {incoming.prefill.engine_id for incoming in self._incoming.values() if incoming.is_armed}
            for name in self._to_disconnect - in_use - self._changing.keys():
                self._to_disconnect.remove(name)
                self._change(name, partial(self._connections.disconnect, name))

    def _arm(self) -> None:
        """Reports each waiting request as armed, which means ready to be written to, once its handshake is done."""
        for request_id, incoming in self._incoming.items():
            name = incoming.prefill.engine_id
            if incoming.is_armed or incoming.is_unreachable or name in self._changing or name in self._to_disconnect:
                continue
            if not self._connections.is_connected(name):
                self._change(name, partial(self._connections.connect, incoming.prefill))
            elif incoming.blocks_are_free is None or incoming.blocks_are_free.query():
                incoming.is_armed = True
                incoming.blocks_left *= self._rank.count_writers(incoming.prefill)
                self._report.armed.append(request_id)

    def _change(self, engine_id: str, try_at: Callable[[float], bool]) -> None:
        """Has a new thread take turns with the agent, until `try_at` says that it is done."""

        def is_done() -> bool:
            with self._rank.agent_lock:
                return try_at(time.monotonic())

        def keep_trying() -> None:
            self._rank.use_gpu()
            while not is_done():
                time.sleep(CONNECT_POLL_SECONDS)

        self._changing[engine_id] = in_new_thread(keep_trying)

    def _read_notifications(self) -> set[str]:
        landed: set[str] = set()
        try:
            notifications = self._rank.read_notifications()
        except Exception:
            log.exception("kvpush: NIXL's notifications could not be read")
            return landed
        for request_id, blocks in notifications:
            if (incoming := self._incoming.get(request_id)) and incoming.is_armed:
                incoming.blocks_left -= blocks  # slices may land in any order, so each says how much it held
                if not incoming.blocks_left:
                    del self._incoming[request_id]
                    landed.add(request_id)
        return landed
