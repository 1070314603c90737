"""Finds the requests whose own connection has died without a sign, on an endpoint that still answers its polls.

Silence alone proves nothing: a whole answer shows no byte until its end, and a stream may wait for its turn. So the
endpoint is asked. A connection is dead if the endpoint keeps saying that it does not have the request, or that it has
sent more than has come. One that cannot be asked, such as a plain vLLM, gets a long deadline instead.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakKeyDictionary

import aiohttp

from kvpush_router.clock import ResponsiveClock
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Cause
from kvpush_router.request.client import EndpointClient
from kvpush_router.request.waits import Wait, Waits

CHECK_SECONDS = 2
LOST_CHECKS_TO_MOVE, LOST_CHECKS_TO_FAIL = 2, 5  # a request that cannot move waits longer, in case TCP recovers
SILENT_STREAM_SECONDS, SILENT_ANSWER_SECONDS = 300, 3600  # the first is vLLM's own limit for a step


@dataclass(slots=True)
class Quiet:
    """How long one wait has seen no byte move."""

    activity: int
    since: float
    lost_checks: int = 0  # in a row, at which the endpoint's view of the request differed from the router's


class DeadConnections:
    def __init__(self, client: EndpointClient, waits: Waits, clock: ResponsiveClock) -> None:
        self._client, self._waits, self._clock = client, waits, clock
        self._quiet: WeakKeyDictionary[Wait, Quiet] = WeakKeyDictionary()

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await asyncio.gather(*map(self._check, list(self._waits)))

    async def _check(self, endpoint: Endpoint) -> None:
        if not (suspects := list(filter(self._stays_quiet, self._waits.get(endpoint, ())))):
            return
        try:
            sent_bytes = await self._client.open_requests(endpoint)
        except (aiohttp.ClientError, TimeoutError):
            return  # the monitor judges an endpoint that does not answer
        for wait in suspects:
            if self._is_open(wait) and self._stays_quiet(wait) and self._is_dead(wait, sent_bytes):
                wait.cut(Cause.DEAD_CONNECTION)

    def _is_open(self, wait: Wait) -> bool:
        return wait in self._waits.get(wait.endpoint, ())

    def _stays_quiet(self, wait: Wait) -> bool:
        if wait.call.is_awaited and (quiet := self._quiet.get(wait)) and quiet.activity == wait.call.activity:
            return True
        self._quiet[wait] = Quiet(wait.call.activity, self._clock.now())
        return False

    def _is_dead(self, wait: Wait, sent_bytes: Mapping[str, int] | None) -> bool:
        call, quiet = wait.call, self._quiet[wait]
        if sent_bytes is None:
            most_seconds = SILENT_STREAM_SECONDS if call.is_streamed else SILENT_ANSWER_SECONDS
            return self._clock.now() - quiet.since > most_seconds
        is_in_step = call.request_id in sent_bytes and sent_bytes[call.request_id] <= call.received_bytes
        quiet.lost_checks = 0 if is_in_step else quiet.lost_checks + 1
        if quiet.lost_checks < LOST_CHECKS_TO_MOVE:
            return False
        return quiet.lost_checks >= LOST_CHECKS_TO_FAIL or wait.is_movable()
