"""One decode rank: it gets ready for writes, and counts their notifications. It all runs in vLLM's own thread."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kvpush_connector.engine.internals import NixlWorker, read_notification
from kvpush_connector.engine.scheduler import log
from kvpush_connector.engine.stats import PushStats
from kvpush_connector.engine.steps import LINGER_SECONDS, POLL_SECONDS, Orders, Report
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Peer


@dataclass
class Incoming:
    prefill: Peer
    blocks_left: int  # each counts once for every prefill rank that holds some of this rank's heads


class DecodeWorker(NixlWorker):
    def __init__(self, *args: Any) -> None:
        super().__init__(PushStats(), *args)
        self._incoming: dict[str, Incoming] = {}  # by request id, until it is reported
        self._unarmed: dict[str, Future[Any] | None] = {}
        self._failed: set[str] = set()
        self._gone: set[str] = set()
        self._report = Report()
        self._linger_until = 0.0

    def start_load_kv(self, orders: Orders) -> None:
        super().start_load_kv(orders)
        for request_id, prefill in orders.receive_from.items():
            blocks = count_blocks(orders.reqs_to_recv[request_id].local_block_ids)
            self._incoming[request_id] = Incoming(prefill, blocks * max(1, prefill.ranks // self.world_size))
            self._unarmed[request_id] = None
        self._gone.update(orders.gone)
        self._linger_until = time.monotonic() + LINGER_SECONDS if orders.may_linger else 0.0
        self._failed.update(orders.refuse)
        for request_id in orders.fail:
            if self._incoming.pop(request_id, None):  # else it has landed here, and was reported already
                self._unarmed.pop(request_id, None)
                self.abandon_receive(request_id)
                self._failed.add(request_id)

    def get_transfer_results(self) -> Any:
        self._arm()
        self._await_notifications()
        results = super().get_transfer_results()
        results.finished_recving |= self._failed
        results.failed_recving |= self._failed
        self._failed = set()
        if self._gone:
            self._gone = self.disconnect(self._gone)
        return results

    def take_report(self) -> Report | None:
        if not (self._report.armed or self._report.unreachable):
            return None
        report, self._report = self._report, Report()
        return report

    def peers_in_use(self) -> set[str]:
        return {incoming.prefill.engine_id for incoming in self._incoming.values()}

    def _arm(self) -> None:
        for request_id, handshake in list(self._unarmed.items()):
            if handshake and not handshake.done():
                continue
            if handshake and handshake.exception():
                self._report.unreachable.append(request_id)
                del self._unarmed[request_id]
            elif handshake := self.connect(self._incoming[request_id].prefill, to_write=False):
                self._unarmed[request_id] = handshake
            else:
                self._report.armed.append(request_id)
                del self._unarmed[request_id]

    def _await_notifications(self) -> None:
        waiting = len(self._incoming)
        self._read_notifications()
        while 0 < waiting == len(self._incoming) and not self._report.armed and time.monotonic() < self._linger_until:
            time.sleep(POLL_SECONDS)
            self._read_notifications()

    def _read_notifications(self) -> None:
        try:
            by_sender = self.nixl_wrapper.get_new_notifs()
        except Exception:
            log.exception("kvpush: NIXL's notifications could not be read")
            return
        for notification in (each for notifications in by_sender.values() for each in notifications):
            request_id, blocks = read_notification(notification)
            if (incoming := self._incoming.get(request_id)) and request_id not in self._unarmed:
                incoming.blocks_left -= blocks  # writes may land in any order, so each says how much it held
                if not incoming.blocks_left:
                    del self._incoming[request_id]
                    self.complete_receive(request_id)
