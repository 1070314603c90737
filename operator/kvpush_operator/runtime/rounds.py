"""The one loop that runs periodic jobs, for each resource that has pods on nodes.

Each job of each resource is a task of its own. So a silent pod, a refused write or a long solve delays only that job of
that resource, and never the search for lost pods.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, pause_after
from kvpush_common.logs import describe_error
from kvpush_operator.errors import NameTaken
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.cancellation import raise_if_cancelled

log = logging.getLogger(__name__)

RETRY_SECONDS = 5
# A new leader finds every resource at once. Their first rounds, all together, would starve its Lease's renewal.
SECONDS_BETWEEN_STARTS = 0.02
Round = Callable[[Manifest], Awaitable[int]]  # takes the resource, and returns how many pods it has read from


@dataclass(eq=False)
class Job:
    name: str
    period_seconds: float
    reads_per_second: float  # over all resources
    new_round: Callable[[Key], Round]
    reads: dict[Key, int] = field(default_factory=dict)  # in each resource's last round

    def seconds_between_rounds(self) -> float:
        """With many pods, every resource waits longer. The jitter keeps their rounds from coming all at once."""
        return max(self.period_seconds, sum(self.reads.values()) / self.reads_per_second * random.uniform(0.8, 1.2))


async def run_rounds(cache: Cache, jobs: Sequence[Job]) -> NoReturn:
    tasks: dict[tuple[Key, Job], asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            tasks = {each: task for each, task in tasks.items() if not task.done()}
            for key in cache.resources():
                missing = [job for job in jobs if (key, job) not in tasks]
                if missing and any(pod.spec.node_name for pod in cache.pods(key)):
                    tasks |= {(key, job): group.create_task(_repeat(cache, key, job)) for job in missing}
                    await asyncio.sleep(SECONDS_BETWEEN_STARTS)
            await asyncio.sleep(1)


async def _repeat(cache: Cache, key: Key, job: Job) -> None:
    """Ends when the resource is deleted. A later one of the same name starts afresh."""
    uid, run_round, clock = None, None, asyncio.get_running_loop().time
    while (resource := cache.resource(key)) and uid in (None, resource["metadata"]["uid"]):
        uid, began = resource["metadata"]["uid"], clock()
        try:
            run_round = run_round or job.new_round(key)
            job.reads[key] = await run_round(resource)
        except Exception as error:  # one resource's trouble must not stop the others' jobs
            raise_if_cancelled()
            is_bug = not isinstance(error, (NameTaken, *TRANSIENT_ERRORS))
            about = {"resource": "/".join(key), "error": describe_error(error)}
            log.warning(f"{job.name} failed", extra=about, exc_info=is_bug)
            await asyncio.sleep(pause_after(error, RETRY_SECONDS))
        await asyncio.sleep(began + job.seconds_between_rounds() - clock())
    job.reads.pop(key, None)
