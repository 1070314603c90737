"""Runs the probes that `probe_schedule` says are due, and records each result in its pair's health."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from kvpush_router.clock import wait_at_most
from kvpush_router.errors import Overloaded
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import ProbeSchedule
from kvpush_router.settings import Settings

TICK_SECONDS = 0.5


class Prober:
    def __init__(
        self,
        fleet: Fleet,
        settings: Settings,
        send_probe: Callable[[Pair], Awaitable[bool]],
        on_tick: Callable[[], None],
    ) -> None:
        """`send_probe` returns whether the probe passed. `on_tick` is called after each probe, and twice a second."""
        self._fleet, self._send_probe, self._on_tick = fleet, send_probe, on_tick
        self._schedule = ProbeSchedule(settings.probes_per_minute, time.monotonic(), settings.may_cross_roles)
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Looks for due probes now, without waiting for the next tick."""
        self._woken.set()

    def is_warming(self) -> bool:
        """Whether probes of new pairs are about to end, or some endpoint has yet to have any of its pairs probed."""
        now = time.monotonic()
        pairs = list(self._fleet.snapshot(now).pairs())
        tested = [pair for pair in pairs if pair.health.is_warm or pair.health.failures]
        return any(pair.health.awaits_probe(now) for pair in pairs) or _endpoints_of(tested) != _endpoints_of(pairs)

    async def run(self) -> NoReturn:
        self._schedule.end_all()  # after a failure, which cancelled them all
        async with asyncio.TaskGroup() as group:
            while True:
                self._woken.clear()
                now = time.monotonic()
                for pair in self._schedule.take(self._fleet.snapshot(now), now):
                    group.create_task(self._probe(pair))
                self._on_tick()
                await wait_at_most(TICK_SECONDS, self._woken)

    async def _probe(self, pair: Pair) -> None:
        try:
            if await self._send_probe(pair):
                pair.health.record_passed_probe(time.monotonic())
            else:
                pair.health.record_failure(time.monotonic())
        except Overloaded:  # the router's own trouble says nothing about the pair
            await asyncio.sleep(TICK_SECONDS)
        finally:
            self._schedule.end(pair)
            self.wake()


def _endpoints_of(pairs: list[Pair]) -> set[Endpoint]:
    return {endpoint for pair in pairs for endpoint in (pair.prefill, pair.decode)}
