"""Runs the probes that `probe_schedule` says are due, and records each result in its pair's health."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import ProbeSchedule

MOST_AT_ONCE = 16
TICK_SECONDS = 0.5


class Prober:
    def __init__(
        self,
        fleet: Fleet,
        probes_per_minute: float,
        send_probe: Callable[[Pair], Awaitable[bool]],
        on_tick: Callable[[], None],
    ) -> None:
        """`send_probe` returns whether the probe passed. `on_tick` is called after each probe, and twice a second."""
        self._fleet, self._send_probe, self._on_tick = fleet, send_probe, on_tick
        self._schedule = ProbeSchedule(probes_per_minute, time.monotonic())
        self._running: set[tuple[Endpoint, Endpoint]] = set()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Looks for due probes now, without waiting for the next tick."""
        self._woken.set()

    def is_warming(self) -> bool:
        now = time.monotonic()
        return any(pair.health.awaits_probe(now) for pair in self._fleet.snapshot(now).pairs())

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            while True:
                self._woken.clear()
                now = time.monotonic()
                idle = (p for p in self._fleet.snapshot(now).pairs() if (p.prefill, p.decode) not in self._running)
                for pair in self._schedule.take_due(idle, MOST_AT_ONCE - len(self._running), now):
                    self._running.add((pair.prefill, pair.decode))
                    group.create_task(self._probe(pair))
                self._on_tick()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), TICK_SECONDS)

    async def _probe(self, pair: Pair) -> None:
        try:
            if await self._send_probe(pair):
                pair.health.record_passed_probe(time.monotonic())
            else:
                pair.health.record_failure(time.monotonic())
        finally:
            self._running.remove((pair.prefill, pair.decode))
            self.wake()
