"""Runs `plan.gang_scheduling` over the engines of all resources, since they compete for the same nodes."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from kvpush_common.kube import pause_after
from kvpush_common.logs import describe_error
from kvpush_operator.engines import engines_of
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.cancellation import raise_if_cancelled
from kvpush_operator.observe.clock import timestamp
from kvpush_operator.observe.nodes import Nodes
from kvpush_operator.plan.gang_scheduling import GangScheduler, GangSteps

log = logging.getLogger(__name__)

PERIOD_SECONDS = 0.5


class GangLoop:
    def __init__(self, cache: Cache, nodes: Nodes, reconcile: Callable[[Key], None]) -> None:
        self._cache, self._nodes, self._reconcile = cache, nodes, reconcile
        self._scheduler, self._steps = GangScheduler(), dict[Key, GangSteps]()

    def steps_for(self, key: Key) -> GangSteps:
        return self._steps.get(key) or GangSteps()

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._round()
            except Exception as error:  # it reads every resource's pods, and none of them may end the operator
                raise_if_cancelled()
                log.warning("placing engines failed", extra={"error": describe_error(error)})
                await asyncio.sleep(pause_after(error, 0))
            await asyncio.sleep(PERIOD_SECONDS)

    async def _round(self) -> None:
        pods = {key: self._cache.pods(key) for key in self._cache.resources()}
        every_pod = [pod for own in pods.values() for pod in own]
        engines = engines_of(every_pod) if any(pod.shape.pods > 1 for pod in every_pod) else []
        held = {pod.spec.node_name for each in engines if not each.is_placed for pod in each.pods if pod.spec.node_name}
        nodes = {name: node for name, node in (await self._nodes.read(held)).items() if node}
        steps = self._scheduler.update(engines, nodes, time.monotonic(), timestamp())
        before, self._steps = self._steps, {key: steps.among(own) for key, own in pods.items()} if steps else {}
        for key, own in self._steps.items():
            if own and own != before.get(key):
                self._reconcile(key)
