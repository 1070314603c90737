"""Shares the event loop between the work on new requests and the streams that are running.

Each piece of that work is short, but a thousand uploads can be ready at once. So all of them together get a few
milliseconds in each round of the loop, in the order that they asked.
"""

import asyncio
import time

TURN_SECONDS = 0.005


class Turns:
    """`async with turns:` goes round one piece of work, which must not await."""

    def __init__(self) -> None:
        self._spent_seconds = 0.0  # in this round
        self._began = 0.0

    @property
    def is_spent(self) -> bool:
        return self._spent_seconds > TURN_SECONDS

    async def __aenter__(self) -> None:
        while self.is_spent:  # noqa: ASYNC110
            await asyncio.sleep(0)
        self._began = time.perf_counter()

    async def __aexit__(self, *_: object) -> None:
        self.charge(time.perf_counter() - self._began)

    def charge(self, seconds: float) -> None:
        if seconds and not self._spent_seconds:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._spent_seconds += seconds

    def _next_round(self) -> None:
        self._spent_seconds = 0.0
