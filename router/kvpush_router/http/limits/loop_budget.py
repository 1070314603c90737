"""Shares the event loop between the work on new requests and the streams that are running.

Each piece of that work is short, but a thousand uploads can be ready at once. So all of them together get a few
milliseconds in each round of the loop, in the order that they asked. Reads from sockets have one such budget, and the
work on bodies has another.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

SECONDS_PER_ROUND = 0.005


class LoopBudget:
    def __init__(self) -> None:
        self._spent_seconds = 0.0  # in this round
        self._waiting: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()

    @property
    def is_spent(self) -> bool:
        return self._spent_seconds > SECONDS_PER_ROUND

    async def run(self, work: Callable[[], T]) -> T:
        if not self.is_spent:  # then nothing is waiting either
            return self._timed(work)
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((work, result))
        return await result

    def charge(self, seconds: float) -> None:
        if seconds and not self._spent_seconds:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._spent_seconds += seconds

    def _timed(self, work: Callable[[], T]) -> T:
        began = time.perf_counter()
        try:
            return work()
        finally:
            self.charge(time.perf_counter() - began)

    def _next_round(self) -> None:
        self._spent_seconds = 0.0
        while self._waiting and not self.is_spent:
            work, result = self._waiting.popleft()
            if not result.cancelled():
                try:
                    result.set_result(self._timed(work))
                except Exception as error:
                    result.set_exception(error)
