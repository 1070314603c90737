"""Finds out whether a resource has users, from its routers. The benchmark's own load never passes through those."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NoReturn

import aiohttp
import msgspec

from kvpush_capacity.errors import CapacityError
from kvpush_common.router_contract import REPORT_ROUTE, Demand, RouterReport

QUIET_SECONDS, WATCH_SECONDS = 60, 2
ADVICE = "A benchmark overloads the engines on purpose. To run it all the same, add --while-serving"


class Users:
    def __init__(self, routers: Sequence[aiohttp.ClientSession]) -> None:
        self._routers, self._counts = routers, list[int]()

    async def refuse_if_any(self) -> None:
        demands = await asyncio.gather(*map(_demand, self._routers))
        self._counts = list(map(_requests, demands))
        idle = [each.generating_idle_seconds for each in demands if each.generating_idle_seconds is not None]
        if idle and min(idle) < QUIET_SECONDS:
            raise CapacityError(
                f"it is serving users: it has been idle for {min(idle):.0f} s, and not for {QUIET_SECONDS}. {ADVICE}"
            )

    async def stop_when_they_come(self) -> NoReturn:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for router, before in zip(self._routers, self._counts, strict=True):
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # the others would see them too
                    if _requests(await _demand(router)) > before:
                        raise CapacityError(f"a user's request has come. {ADVICE}")


async def _demand(router: aiohttp.ClientSession) -> Demand:
    async with router.get(REPORT_ROUTE, raise_for_status=True) as response:
        return msgspec.json.decode(await response.read(), type=RouterReport).demand or Demand()


def _requests(demand: Demand) -> int:
    """Counts only those to generate, and not a health check that lists the models."""
    return demand.placed_requests + demand.unplaced_requests
