"""Runs the router's background tasks, so that none can fail unnoticed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)

RESTART_SECONDS = 0.5
FAILURES_IN_A_ROW = 5  # after which /health fails, so that the router is replaced
RECOVERED_SECONDS = 30  # a task that has run for this long starts with a clean record


class Supervisor:
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop itself keeps only weak references
        self._failures_in_a_row = Counter[str]()

    @property
    def failing(self) -> list[str]:
        """The names of the loops that restarts have not cured."""
        return [name for name, count in self._failures_in_a_row.items() if count >= FAILURES_IN_A_ROW]

    def start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Runs something once, such as the clean-up after a request."""
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def keep_running(self, name: str, loop: Callable[[], Awaitable[object]]) -> None:
        self.start(name, self._restart_for_ever(name, loop))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _restart_for_ever(self, name: str, loop: Callable[[], Awaitable[object]]) -> None:
        while True:
            recovery = asyncio.get_running_loop().call_later(RECOVERED_SECONDS, self._failures_in_a_row.pop, name, 0)
            try:
                await loop()
            except Exception as error:
                self._report(name, error)
            finally:
                recovery.cancel()
            self._failures_in_a_row[name] += 1
            await asyncio.sleep(RESTART_SECONDS)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._report(task.get_name(), error)

    def _report(self, name: str, error: BaseException) -> None:
        log.error("background task failed", extra={"task": name}, exc_info=error)
        self._on_failure(name)
