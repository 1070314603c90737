"""One rank that pushes. Its writer runs in a thread beside the model's, and has the NIXL agent for each round."""

import logging
import threading
import time
from collections import deque
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec

from kvpush_connector.contract import SEND_QUEUE_SETTING, own_span
from kvpush_connector.engine.steps import StepOrders
from kvpush_connector.transport.rank_channel import Addresses, Heartbeat, RankEnd
from kvpush_connector.transport.writer import LONGEST_POLL_SECONDS, SEND_QUEUE_ENTRIES, Writer
from kvpush_connector.vllm_adapter.protocols import GpuEvent

if TYPE_CHECKING:
    from kvpush_connector.vllm_adapter.rank import Rank

log = logging.getLogger("vllm.kvpush")

HEARTBEAT_SECONDS = 0.5
REMEMBERED_STEPS = 8  # more than vLLM has under way at once
FEWEST_QUEUE_ENTRIES = 1024


class PrefillWorker:
    def __init__(self, rank: "Rank") -> None:
        entries = msgspec.convert(rank.settings.get(SEND_QUEUE_SETTING, SEND_QUEUE_ENTRIES), int, strict=False)
        if entries < FEWEST_QUEUE_ENTRIES:
            raise ValueError(f"{SEND_QUEUE_SETTING} is {entries}, and must be at least {FEWEST_QUEUE_ENTRIES}")
        self._rank, self._writer = rank, Writer(rank, self._is_computed, entries)
        self.connections = self._writer.connections
        self._marks: deque[tuple[int, GpuEvent]] = deque(maxlen=REMEMBERED_STEPS)  # where each step began
        rank.run_in_background(self._run_writer)

    # In the model's thread.

    def begin_step(self, orders: StepOrders) -> None:
        if self._rank.drafter_outlasts_step:
            self._marks.append((orders.step, self._rank.mark_gpu_work()))

    # In the writer's thread.

    def _is_computed(self, step: int) -> bool:
        """Whether a step's drafter has ended too. vLLM 0.34 calls no hook after the drafter, so the proof is the mark
        that the next step sets before its own work."""
        return next((mark.query() for number, mark in tuple(self._marks) if number > step), False)

    def _run_writer(self, stop: threading.Event) -> None:
        writer, next_heartbeat, patience = self._writer, 0.0, 0.0
        addresses = Addresses(self._rank.engine_id, self._rank.ranks * self._rank.stages, own_span())
        with closing(RankEnd(addresses, self._rank.number)) as core:
            while not stop.is_set():
                try:
                    if order := core.receive(patience):
                        writer.take_order(order, time.monotonic())
                    with self._rank.agent_lock:
                        results = writer.advance(now := time.monotonic())
                    for result in results:
                        core.send(result)
                        self._rank.stats.record_write(result)
                    if now >= next_heartbeat:
                        next_heartbeat = now + HEARTBEAT_SECONDS
                        with self._rank.agent_lock:
                            core.send(Heartbeat(self._rank.number, writer.take_advanced(), writer.needs_restart()))
                    patience = min(HEARTBEAT_SECONDS, writer.patience(now))
                except Exception:
                    log.exception("kvpush: the writer hit an error, and goes on")
                    patience = LONGEST_POLL_SECONDS
