"""Restarts an engine whose quarantine does not end.

Blocks stay in quarantine until there is proof that their peer cannot write, and a lost node may never give any. Ending
the engine's own process is the one other safe way to free them. It is evicted, so that it drains first, and so that
its disruption budget keeps the model serving.
"""

import re
import time
from collections.abc import Mapping, Sequence

from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_connector.contract import QUARANTINED_BLOCKS_METRIC
from kvpush_operator.api.spec import Spec
from kvpush_operator.engines import Engine
from kvpush_operator.runtime.events import post_event

HOLDS_BLOCKS = re.compile(rf"^{QUARANTINED_BLOCKS_METRIC}(\{{.*\}})? [1-9]", re.MULTILINE)
RETRY_SECONDS = 10


class Quarantines:
    """Those of one resource."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._since: dict[str, float] = {}  # by engine uid
        self._next_try = 0.0

    async def check(
        self, resource: Manifest, spec: Spec, serving: Sequence[Engine], pages: Mapping[str, str | None]
    ) -> None:
        """Takes each endpoint's metrics. A page that is missing leaves the engine's clock as it is."""
        now = time.monotonic()

        def holds_blocks(engine: Engine) -> bool:
            own = [pages.get(endpoint.name) for endpoint in engine.endpoints]
            return any(engine.uid in self._since if page is None else HOLDS_BLOCKS.search(page) for page in own)

        self._since = {engine.uid: self._since.get(engine.uid, now) for engine in serving if holds_blocks(engine)}
        seconds = spec.recovery.quarantine_seconds
        overdue = [engine for engine in serving if now - self._since.get(engine.uid, now) >= seconds]
        engine = next((engine for engine in overdue if _others_can_serve(spec, serving, engine)), None)
        if engine is None or now < self._next_try:
            return
        self._next_try, pod = now + RETRY_SECONDS, engine.pods[0]
        if await self._kube.evict(pod.metadata.namespace, pod.name, pod.uid):
            message = f"Restarting {engine.name}, which has held KV blocks for a silent peer for {seconds} s."
            await post_event(self._kube, resource, "QuarantineRestart", message, is_warning=False)


def _others_can_serve(spec: Spec, serving: Sequence[Engine], engine: Engine) -> bool:
    others = [other for other in serving if other.uid != engine.uid]
    return any(spec.router.fallback_policy == "Local" or other.role is engine.role for other in others)
