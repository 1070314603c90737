"""One decode rank: it gets ready for writes, and counts their notifications. It runs within the model's steps."""

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvpush_connector.engine.steps import LINGER_SECONDS, POLL_SECONDS, StepOrders, StepReport
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Peer
from kvpush_connector.transport.connections import Connections, HandshakeFailed
from kvpush_connector.vllm_adapter.protocols import TransferResults

if TYPE_CHECKING:
    from kvpush_connector.vllm_adapter.rank import Rank

log = logging.getLogger("vllm.kvpush")

AGENT_WAIT_SECONDS = 0.002  # for a stand-in's writer. After that it is left to the next step, so that streams go on


@dataclass
class Incoming:
    prefill: Peer
    blocks_left: int  # each counts once for every prefill rank, of any stage, that holds some of this rank's heads
    is_armed: bool = False


class DecodeWorker:
    def __init__(self, rank: "Rank", writers_connections: Connections | None) -> None:
        self._rank, self._connections = rank, Connections(rank, to_write=False, beside=writers_connections)
        self._incoming: dict[str, Incoming] = {}  # by request id, until it is reported
        self._unarmed: dict[Peer, list[str]] = {}  # the requests that wait for a handshake
        self._failed: set[str] = set()
        self._to_disconnect: set[str] = set()  # engine ids
        self._report = StepReport()
        self._linger_until = 0.0

    def begin_step(self, orders: StepOrders) -> None:
        now = time.monotonic()
        for request_id, (prefill, blocks) in orders.receive.items():
            self._rank.begin_receive(request_id, blocks, prefill)
            writers = prefill.stages * max(1, prefill.ranks // self._rank.ranks)
            self._incoming[request_id] = Incoming(prefill, count_blocks(blocks) * writers)
            self._unarmed.setdefault(prefill, []).append(request_id)
        self._to_disconnect.update(orders.gone)
        self._to_disconnect.update(name for name in orders.reconnect if self._connections.may_reconnect(name, now))
        self._linger_until = now + LINGER_SECONDS if orders.may_linger else 0.0
        self._failed.update(orders.refuse)
        # One that is not incoming any more has landed here, and was reported already.
        self._failed.update(request_id for request_id in orders.fail if self._incoming.pop(request_id, None))

    def transfer_results(self) -> TransferResults:
        landed = self._poll()
        while self._incoming and not landed and not self._report.armed and time.monotonic() < self._linger_until:
            time.sleep(POLL_SECONDS)
            landed = self._poll()
        failed, self._failed = self._failed, set()
        return self._rank.report_receives(landed, failed)

    def take_report(self) -> StepReport | None:
        if not (self._report.armed or self._report.unreachable):
            return None
        report, self._report = self._report, StepReport()
        return report

    def _poll(self) -> set[str]:
        """Does all the work that needs the NIXL agent. Returns the requests whose last blocks have landed."""
        if not self._rank.agent_lock.acquire(timeout=AGENT_WAIT_SECONDS):
            return set()
        try:
            self._disconnect()
            self._arm()
            return self._read_notifications()
        finally:
            self._rank.agent_lock.release()

    def _disconnect(self) -> None:
        """Closes the connections that are to be closed, once no write uses them. The next request shakes hands anew."""
        if self._to_disconnect:
            in_use = {incoming.prefill.engine_id for incoming in self._incoming.values() if incoming.is_armed}
            for name in self._to_disconnect - in_use:
                if self._connections.disconnect(name, time.monotonic()):
                    self._to_disconnect.remove(name)

    def _arm(self) -> None:
        """Reports each waiting request as armed, which means ready to be written to, once its handshake is done."""
        for prefill in list(self._unarmed):
            try:
                if prefill.engine_id in self._to_disconnect or not self._connections.connect(prefill, time.monotonic()):
                    continue
            except HandshakeFailed:
                self._report.unreachable += self._unarmed.pop(prefill)
                continue
            for request_id in self._unarmed.pop(prefill):
                if incoming := self._incoming.get(request_id):
                    incoming.is_armed = True
                    self._report.armed.append(request_id)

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
