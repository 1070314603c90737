"""Tells endpoints when Kubernetes reports that a peer's container has ended.

An endpoint keeps blocks in quarantine while a lost peer might still write to them, and this notice is the proof
that it cannot. Engines notice by themselves when a peer restarts at the same address. They need the operator only when
the address has gone too.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec

from kvpush_connector.contract import GONE_ROUTE, ContainerEnded, Role
from kvpush_operator.engines import Engine, engines_of
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.pod_client import PodClient
from kvpush_operator.views.pods import Pod

RETRY_SECONDS = 2
GIVE_UP_SECONDS = 600  # an engine that cannot be reached for so long has been restarted by its liveness probe
END_OF_TIME = 2.0**40  # covers every container that the pod has run, whatever its node's clock said


@dataclass
class Notice:
    """One exit, and the engines that have been told of it."""

    ended: ContainerEnded
    key: Key
    expires_at: float
    told: set[str] = field(default_factory=set)  # the uids of engines, with those that are being told


class ExitNotifier:
    def __init__(self, cache: Cache, client: PodClient) -> None:
        self._cache, self._client = cache, client
        self._notices: dict[ContainerEnded, Notice] = {}
        self._woken = asyncio.Event()

    def on_pod_event(self, key: Key, pod: Pod) -> None:
        """Looks for new exits. This cannot wait for a reconcile, because a deleted pod's last state is not cached."""
        for ended in pod.engine_exits() if pod.role in tuple(Role) else ():
            self._add(key, ended)

    def on_node_switched_off(self, key: Key, pod: Pod) -> None:
        """Takes the proof that its node is off as the report that the pod's kubelet cannot give."""
        self._add(key, ContainerEnded(pod.uid, END_OF_TIME))

    def _add(self, key: Key, ended: ContainerEnded) -> None:
        if ended not in self._notices:
            self._notices[ended] = Notice(ended, key, time.monotonic() + GIVE_UP_SECONDS)
            self._woken.set()

    async def run(self) -> NoReturn:
        """Each engine is told by a task of its own, so that a silent one delays no other."""
        async with asyncio.TaskGroup() as group:
            while True:
                await self._woken.wait()
                self._woken.clear()
                self._notices = {ended: n for ended, n in self._notices.items() if n.expires_at > time.monotonic()}
                for notice in self._notices.values():
                    for engine in self._untold(notice):
                        notice.told.add(engine.uid)
                        group.create_task(self._tell(engine, notice))

    def _untold(self, notice: Notice) -> list[Engine]:
        engines = engines_of(self._cache.pods(notice.key))
        return [e for e in engines if e.has_started and e.uid not in notice.told]

    async def _tell(self, engine: Engine, notice: Notice) -> None:
        """Unless every endpoint of the engine takes the notice, it is tried again."""
        body = msgspec.json.encode(notice.ended)
        for endpoint in engine.endpoints:
            if not (endpoint.url and await self._client.post(notice.key, endpoint.url + GONE_ROUTE, body)):
                await asyncio.sleep(RETRY_SECONDS - time.monotonic() % RETRY_SECONDS)  # so that retries share a pass
                notice.told.discard(engine.uid)
                self._woken.set()
                return
