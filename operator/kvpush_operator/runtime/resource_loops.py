"""Runs a periodic job for each resource that has pods with addresses, within a budget that all resources share."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import NoReturn

from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS
from kvpush_operator.runtime.applier import NameTaken
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.cancellation import raise_if_cancelled

log = logging.getLogger(__name__)

RETRY_SECONDS = 5
# A new leader finds every resource at once. Their first rounds, all together, would starve its Lease's renewal.
SECONDS_BETWEEN_STARTS = 0.02
Job = Callable[[Manifest], Awaitable[int]]  # takes the resource, and returns how many pods it has read from


class ResourceLoops:
    def __init__(self, cache: Cache, name: str, period_seconds: float, reads_per_second: float) -> None:
        self._cache, self._name, self._period, self._reads_per_second = cache, name, period_seconds, reads_per_second
        self._reads: dict[Key, int] = {}  # in each resource's last round

    async def run(self, new_job: Callable[[Key], Job]) -> NoReturn:
        tasks: dict[Key, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                tasks = {key: task for key, task in tasks.items() if not task.done()}
                for key in self._cache.resources():
                    if key not in tasks and any(pod.spec.node_name for pod in self._cache.pods(key)):
                        tasks[key] = group.create_task(self._repeat(key, new_job(key)))
                        await asyncio.sleep(SECONDS_BETWEEN_STARTS)
                await asyncio.sleep(1)

    async def _repeat(self, key: Key, job: Job) -> None:
        """Ends when the resource is deleted. A later one of the same name gets a new job."""
        uid = None
        while (resource := self._cache.resource(key)) and uid in (None, resource["metadata"]["uid"]):
            uid, began = resource["metadata"]["uid"], asyncio.get_running_loop().time()
            try:
                self._reads[key] = await job(resource)
            except Exception as error:  # one resource's trouble must not stop the others' jobs
                raise_if_cancelled()
                is_bug = not isinstance(error, (NameTaken, *TRANSIENT_ERRORS))
                log.warning(
                    f"{self._name} failed", extra={"resource": "/".join(key), "error": repr(error)}, exc_info=is_bug
                )
                await asyncio.sleep(RETRY_SECONDS)
            # With many pods, every resource waits longer. The jitter keeps their rounds from coming all at once.
            shared = sum(self._reads.values()) / self._reads_per_second * random.uniform(0.8, 1.2)
            await asyncio.sleep(began + max(self._period, shared) - asyncio.get_running_loop().time())
        self._reads.pop(key, None)
