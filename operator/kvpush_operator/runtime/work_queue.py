"""A queue of keys that holds each at most once, never runs one twice at a time, and retries with backoff."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from kvpush_common.kube import pause_after
from kvpush_common.logs import describe_error
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.cancellation import raise_if_cancelled

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 60
AT_ONCE = 8
SLOW_SECONDS = 0.5  # a run that takes longer is waiting for something of its own, and no longer counts among those


class WorkQueue:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._running: dict[Key, float] = {}  # since when
        self.outcomes = {"ok": 0, "error": 0}
        self._failures: dict[Key, int] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._slots = asyncio.Semaphore(AT_ONCE)

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._running:
                self._queue.put_nowait(key)

    def add_after(self, key: Key, seconds: float) -> None:
        """Sets the key's one timer, unless it is already due sooner. Any run of that key cancels it."""
        loop = asyncio.get_running_loop()
        if other := self._timers.get(key):
            if other.when() <= loop.time() + seconds:
                return
            other.cancel()
        self._timers[key] = loop.call_later(seconds, self.add, key)

    async def work(self, handle: Callable[[Key], Awaitable[None]]) -> NoReturn:
        """Start several times `AT_ONCE` of these, so that slow resources do not keep the others waiting."""
        while True:
            with contextlib.ExitStack() as slot:
                await self._slots.acquire()
                slot.callback(self._slots.release)
                key = await self._queue.get()
                slot.callback(asyncio.get_running_loop().call_later(SLOW_SECONDS, slot.close).cancel)
                await self._run(key, handle)

    async def _run(self, key: Key, handle: Callable[[Key], Awaitable[None]]) -> None:
        self._wanted.discard(key)
        self._running[key] = time.monotonic()
        if timer := self._timers.pop(key, None):
            timer.cancel()
        try:
            await handle(key)
            self._failures.pop(key, None)
            self.outcomes["ok"] += 1
        except Exception as error:  # one bad resource must not hold up another
            raise_if_cancelled()
            self._retry_later(key, error)
            self.outcomes["error"] += 1
        finally:
            del self._running[key]
            if key in self._wanted:
                self._queue.put_nowait(key)

    def longest_running_seconds(self) -> float:
        now = time.monotonic()
        return now - min(self._running.values(), default=now)

    def _retry_later(self, key: Key, error: Exception) -> None:
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        delay = min(FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 16), LONGEST_RETRY_SECONDS) * random.uniform(0.8, 1)
        delay = pause_after(error, delay)
        is_bug = isinstance(error, LookupError | TypeError | AttributeError | ValueError | AssertionError)
        context = {"resource": "/".join(key), "error": describe_error(error), "retry_seconds": round(delay, 2)}
        log.warning("reconcile failed", extra=context, exc_info=error if is_bug else None)
        self.add_after(key, delay)
