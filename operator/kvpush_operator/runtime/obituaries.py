"""Tells engines when Kubernetes reports that a peer's container has ended, so that they can free its quarantine.

An engine that restarts in place is noticed without the operator. This is for one whose address goes with it.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NoReturn

import aiohttp
import msgspec

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import GONE_ROUTE, ContainerEnded, Role
from kvpush_operator.planning.observed import ended_containers, is_running, label, pod_url
from kvpush_operator.runtime.cache import Cache, Key

RETRY_SECONDS = 2
GIVE_UP_SECONDS = 600  # an engine that cannot be reached for so long has been restarted by its liveness probe
TIMEOUT = aiohttp.ClientTimeout(total=3)


@dataclass
class Notice:
    key: Key
    role: str
    expires: float
    told: set[str] = field(default_factory=set)  # pod uids


class Obituaries:
    def __init__(self, cache: Cache, session: aiohttp.ClientSession) -> None:
        self._cache, self._session = cache, session
        self._notices: dict[ContainerEnded, Notice] = {}
        self._news = asyncio.Event()

    def notice(self, key: Key, pod: Manifest) -> None:
        """Takes every pod event. A deleted pod's last state is in no cache, so this cannot wait for a reconcile."""
        for ended in ended_containers(pod):
            if ended not in self._notices:
                self._notices[ended] = Notice(key, label(pod, labels.ROLE), time.monotonic() + GIVE_UP_SECONDS)
                self._news.set()

    async def run(self) -> NoReturn:
        while True:
            await self._news.wait()
            self._news.clear()
            self._notices = {ended: n for ended, n in self._notices.items() if n.expires > time.monotonic()}
            calls = [self._tell(pod, ended, n) for ended, n in self._notices.items() for pod in self._untold(n)]
            if not all(await asyncio.gather(*calls)):
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self._news.set)

    def _untold(self, notice: Notice) -> list[Manifest]:
        peers = Role.DECODE if notice.role == Role.PREFILL else Role.PREFILL
        pods = (pod for pod in self._cache.all(notice.key, kinds.POD) if label(pod, labels.ROLE) == peers)
        return [pod for pod in pods if is_running(pod) and pod["metadata"]["uid"] not in notice.told]

    async def _tell(self, pod: Manifest, ended: ContainerEnded, notice: Notice) -> bool:
        body = msgspec.json.encode(ended)
        try:
            async with self._session.post(pod_url(pod) + GONE_ROUTE, data=body, timeout=TIMEOUT, raise_for_status=True):
                notice.told.add(pod["metadata"]["uid"])
                return True
        except (aiohttp.ClientError, TimeoutError):
            return False
