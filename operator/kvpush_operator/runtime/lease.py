"""Leader election on a Lease, with a bound on how long the leader's writes stay safe.

Each replica tries every two seconds. The holder renews the Lease. Another replica takes it only after it has seen no
renewal for `LEASE_SECONDS`, by its own clock. The holder stops leading `LEAD_SECONDS` after it began its last renewal,
which is sooner. `seconds_left` lets each write be cut off by then, so two leaders never write at once.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, KubeError
from kvpush_common.logs import describe_error

log = logging.getLogger(__name__)

LEASE_SECONDS = 15  # others wait this long after the last renewal that they saw
LEAD_SECONDS = 10  # and the leader stops this long after it began that renewal
RETRY_SECONDS = 2
TRY_SECONDS = 5


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str, served: Sequence[str] = ()) -> None:
        """`served` has the namespaces that the operator watches, which `kvpush status` looks at."""
        self._notes = {"annotations": {labels.NAMESPACES_ANNOTATION: ",".join(served)}}
        self._kube, self._namespace, self._name, self._identity = kube, namespace, name, identity
        self._leads_until = -math.inf
        self._seen: tuple[str, float] = ("", 0.0)  # a version, and since when: no other machine's clock is trusted
        self.tried_at = time.monotonic()

    def seconds_left(self) -> float:
        return self._leads_until - time.monotonic()

    async def acquire(self) -> None:
        while not await self._try():  # noqa: ASYNC110 - only the API server knows
            await asyncio.sleep(RETRY_SECONDS)
        log.info("leading", extra={"identity": self._identity})

    async def hold(self) -> None:
        """Keeps renewing the Lease, and returns when the lead is lost."""
        while self.seconds_left() > 0:
            await asyncio.sleep(RETRY_SECONDS)
            await self._try()
        log.warning("no longer leading", extra={"identity": self._identity})

    async def release(self) -> None:
        """Gives the Lease up, so that the next leader need not wait for it to expire."""
        self._leads_until = -math.inf
        with contextlib.suppress(*TRANSIENT_ERRORS):
            async with asyncio.timeout(TRY_SECONDS):
                live = await self._kube.get(kinds.LEASE, self._namespace, self._name)
                if live and live["spec"].get("holderIdentity") == self._identity:
                    await self._update(live, {"holderIdentity": None})

    async def _try(self) -> bool:
        began = self.tried_at = time.monotonic()
        try:
            async with asyncio.timeout(TRY_SECONDS):
                is_ours = await self._take_or_renew()
        except TRANSIENT_ERRORS as error:
            if not (isinstance(error, KubeError) and error.status == 409):  # another replica was quicker
                log.warning("the Lease was not reached", extra={"error": describe_error(error)})
            return False
        self._leads_until = began + LEAD_SECONDS if is_ours else -math.inf
        return is_ours

    async def _take_or_renew(self) -> bool:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        ours: Manifest = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        live = await self._kube.get(kinds.LEASE, self._namespace, self._name)
        if live is None:
            metadata = {"name": self._name, "namespace": self._namespace, **self._notes}
            await self._kube.create(kinds.LEASE, {"metadata": metadata, "spec": ours | {"acquireTime": now}})
            return True
        if self._seen[0] != live["metadata"]["resourceVersion"]:
            self._seen = (live["metadata"]["resourceVersion"], time.monotonic())
        holder, seconds = live["spec"].get("holderIdentity"), live["spec"].get("leaseDurationSeconds", LEASE_SECONDS)
        if holder != self._identity:
            if holder and time.monotonic() < self._seen[1] + seconds:
                return False
            ours |= {"acquireTime": now, "leaseTransitions": live["spec"].get("leaseTransitions", 0) + 1}
        await self._update(live, ours)
        return True

    async def _update(self, live: Manifest, spec: Manifest) -> None:
        patch = {"metadata": {"resourceVersion": live["metadata"]["resourceVersion"], **self._notes}, "spec": spec}
        await self._kube.merge_patch(kinds.LEASE, self._namespace, self._name, patch)
