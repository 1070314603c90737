"""One prefill rank: it posts writes and watches them end, in a thread beside the model's."""

import contextlib
import queue
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvpush_connector.engine.internals import NixlWorker
from kvpush_connector.engine.scheduler import log
from kvpush_connector.engine.stats import PushStats
from kvpush_connector.engine.steps import LINGER_SECONDS, POLL_SECONDS, Orders, Report, WriteResult
from kvpush_connector.handoff.effects import Write
from kvpush_connector.handoff.prefill import STALLED_SECONDS

SLOW_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Job:
    write: Write
    began: float = field(default_factory=time.perf_counter)
    handshake: Future[Any] | None = None
    posted: bool = False
    handles: list[Any] = field(default_factory=list)  # of the parts that may still be writing
    telemetry: list[Any] = field(default_factory=list)
    is_first: bool = False
    failed: bool = False
    abandoned: bool = False


class PrefillWorker(NixlWorker):
    def __init__(self, *args: Any) -> None:
        super().__init__(PushStats(), *args)
        self._orders: queue.SimpleQueue[Orders] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[tuple[WriteResult, list[Any]]] = queue.SimpleQueue()
        self._may_linger = False
        # The background thread's own:
        self._jobs: list[Job] = []
        self._to_drop: set[str] = set()
        self._written_to: set[str] = set()

    def take_orders(self, orders: Orders) -> None:
        self._may_linger = orders.may_linger
        if not orders.is_empty:
            self._orders.put(orders)
            self.wake.set()

    def take_report(self) -> Report | None:
        report, patience = Report(), LINGER_SECONDS if self._may_linger and self._jobs else 0
        self._may_linger = False
        with contextlib.suppress(queue.Empty):
            while True:
                result, telemetry = self._ended.get(timeout=0 if report.writes else patience)
                report.writes.append(result)
                for part in telemetry:
                    self.xfer_stats.record_transfer(part)
        return report if report.writes else None

    def peers_in_use(self) -> set[str]:
        return {job.write.to.engine_id for job in self._jobs if job.posted}

    def run_in_background(self) -> None:
        while not self.stopping.is_set():
            self.wake.clear()
            try:
                self._read_orders()
                self._advance_jobs()
                if self._to_drop:
                    self._written_to -= self._to_drop
                    self._to_drop = self.disconnect(self._to_drop)
            except Exception:
                log.exception("kvpush: the writer hit an error, and goes on")
            self.wake.wait(self._patience())

    def _patience(self) -> float | None:
        if any(time.perf_counter() - job.began < STALLED_SECONDS for job in self._jobs):
            return POLL_SECONDS
        return SLOW_POLL_SECONDS if self._jobs or self._to_drop else None

    def _read_orders(self) -> None:
        while not self._orders.empty():
            orders = self._orders.get()
            self._jobs += map(Job, orders.writes)
            self._to_drop.update(orders.gone)
            for job in self._jobs:
                job.abandoned |= job.write.to.engine_id in orders.gone
            for peer in orders.connect:
                if peer.engine_id not in self._to_drop:
                    self.connect(peer, to_write=True)

    def _advance_jobs(self) -> None:
        """A handoff's chunks go one after another, so that each one's time is its own."""
        busy, left = set(), []
        for job in self._jobs:
            if job.write.handoff in busy or not self._advance(job):
                busy.add(job.write.handoff)
                left.append(job)
        self._jobs = left

    def _advance(self, job: Job) -> bool:
        """True once the job has ended and been reported."""
        job.failed |= job.abandoned
        if not job.posted and not job.failed:
            try:
                self._post(job)
            except Exception as error:
                log.warning("kvpush: cannot write to %r: %r", job.write.to.engine_id, error)
                job.failed = True
        job.handles = [handle for handle in job.handles if not self._has_ended(job, handle)]
        if job.handles or not (job.posted or job.failed):
            return False
        if job.failed and job.posted:
            self._to_drop.add(job.write.to.engine_id)  # a broken connection stays broken, so shake hands anew
        size = sum(part.totalBytes for part in job.telemetry)
        result = WriteResult(
            job.write.handoff, job.write.number, not job.failed, time.perf_counter() - job.began, size, job.is_first
        )
        self._ended.put((result, job.telemetry))
        return True

    def _post(self, job: Job) -> None:
        if job.write.to.engine_id in self._to_drop:
            raise ConnectionError("the connection is being closed")
        if job.handshake:
            if not job.handshake.done():
                return
            job.handshake.result()
        job.handshake = self.connect(job.write.to, to_write=True)
        if job.handshake is None:
            job.posted, job.began = True, time.perf_counter()  # a first handshake says nothing about the link
            job.is_first = job.write.to.engine_id not in self._written_to
            self._written_to.add(job.write.to.engine_id)
            job.failed = not self.post_write(job.write, job.handles)

    def _has_ended(self, job: Job, handle: Any) -> bool:
        try:
            state = "ERR" if job.abandoned else self.nixl_wrapper.check_xfer_state(handle)
            if state == "PROC":
                return False
            if state == "DONE":
                job.telemetry.append(self.nixl_wrapper.get_xfer_telemetry(handle))
        except Exception as error:
            state = repr(error)
        if state != "DONE" and not job.failed:
            log.warning("kvpush: a write to %r failed: %s", job.write.to.engine_id, state)
            self.xfer_stats.record_failed_transfer()
            job.failed = True
        try:
            self.nixl_wrapper.release_xfer_handle(handle)
        except Exception:
            return False  # an error alone does not prove that the hardware has stopped writing
        return True
