"""Sends the synthetic requests that warm a new pair, and that measure one which users' requests do not."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from kvpush_router.body import Body
from kvpush_router.endpoints import COMPLETIONS
from kvpush_router.engines import Engine
from kvpush_router.errors import HandoffFailed
from kvpush_router.handoff import Handoff
from kvpush_router.legs import Call, Legs
from kvpush_router.metrics import Metrics
from kvpush_router.picker import Picker
from kvpush_router.routes import Route
from kvpush_router.settings import Settings

log = logging.getLogger(__name__)

# On EFA, small and large writes take different paths, and each has been seen to fail alone.
PROBE_TOKENS = (8, 512)
SUSPECT_SECONDS = 15  # a probe of a slow link is long, and shares its engines with users' requests
IDLE_SECONDS = 60
PATIENCE_WITH_A_BUSY_ENGINE_SECONDS = 5
MOST_AT_ONCE = 16
BURST = 4


def probe_due(route: Route) -> tuple[int, float]:
    """Its rank (new, failed, suspect or idle), and when it should next be probed."""
    link = route.link
    if link.failures:
        return 1, link.resting_until
    if not link.is_warm:
        return 0, -route.weight
    patience = PATIENCE_WITH_A_BUSY_ENGINE_SECONDS * bool(route.prefill.requests)
    if route.is_suspect:
        # Or routers fall into step, and their probes slow each other. The clock's fraction is as good as a lot.
        jitter = 0.5 + link.measured_at * 1000 % 1
        return 2, link.measured_at + SUSPECT_SECONDS * jitter + patience
    return 3, link.measured_at + IDLE_SECONDS + patience


class Prober:
    def __init__(
        self, settings: Settings, legs: Legs, picker: Picker, metrics: Metrics, on_room: Callable[[], None]
    ) -> None:
        self._settings, self._legs, self._picker, self._metrics, self._on_room = (
            settings,
            legs,
            picker,
            metrics,
            on_room,
        )
        self._running: dict[tuple[Engine, Engine], asyncio.Task[None]] = {}
        self._allowance, self._allowed_at = float(BURST), time.monotonic()
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    def is_warming(self) -> bool:
        now = time.monotonic()
        return any(route.link.is_being_checked(now) for routes in self._picker.routes(now).values() for route in routes)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            while True:
                self._news.clear()
                for route in self._due(time.monotonic()):
                    self._running[route.prefill, route.decode] = group.create_task(self._probe(route))
                self._on_room()  # a request may be waiting for a check that is taking too long
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), 0.5)

    def _due(self, now: float) -> list[Route]:
        """Warming is free of the budget. The rest go by how overdue they are, failed pairs first."""
        earned = (now - self._allowed_at) * self._settings.probes_per_minute / 60
        self._allowance, self._allowed_at = min(BURST, self._allowance + earned), now
        idle = (
            r
            for routes in self._picker.routes(now).values()
            for r in routes
            if (r.prefill, r.decode) not in self._running
        )
        waiting = sorted(((probe_due(route), route) for route in idle), key=lambda each: each[0])
        due: list[Route] = []
        for (rank, due_at), route in waiting:
            if len(due) + len(self._running) >= MOST_AT_ONCE or (rank and self._allowance < 1):
                break
            if due_at <= now:
                self._allowance -= bool(rank)
                due.append(route)
        return due

    async def _probe(self, route: Route) -> None:
        try:
            for tokens in PROBE_TOKENS:
                await self._push(route, tokens)
            route.link.passed_probe(time.monotonic())
        except HandoffFailed as failure:
            context = {"prefill": route.prefill.name, "engine": route.decode.name, "reason": failure.reason}
            log.warning("probe failed", extra=context)
            route.link.failed(time.monotonic())
        finally:
            del self._running[route.prefill, route.decode]
            self.wake()

    async def _push(self, route: Route, tokens: int) -> None:
        """An engine that refuses the request itself cannot be probed. That is no reason to keep users from it."""
        prompt = random.choices(range(100, 1000), k=tokens)  # ids that every vocabulary has, and no cache
        body = Body(COMPLETIONS, msgspec.json.encode({"prompt": prompt, "max_tokens": 1, "stream": True}))
        call = Call(body, COMPLETIONS.path, {}, "probe", is_probe=True)
        handoff = Handoff(call, route, self._legs, self._settings, self._metrics, self._on_room)
        try:
            reply = await handoff.run()
            if reply.rest:
                await handoff.finish_quietly()
        finally:
            handoff.close(client_left=False)
