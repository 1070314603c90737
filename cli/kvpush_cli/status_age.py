"""Finds out whether an operator keeps a resource's status current. It writes only changes, so its Lease must tell."""

import asyncio
from datetime import UTC, datetime

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.runtime.lease import LEASE_SECONDS, RETRY_SECONDS


class OperatorLeases:
    """Reads each Lease once."""

    def __init__(self, kube: Kube) -> None:
        self._kube, self._read = kube, dict[str, tuple[Manifest | None, bool]]()

    async def staleness(self, resource: Manifest) -> dict[str, object] | None:
        """Returns None if the status is current, or does not name its operator."""
        if not (path := resource.get("status", {}).get("operatorLease")):
            return None
        if path not in self._read:
            self._read[path] = await self._look(*path.partition("/")[::2])
        lease, is_held = self._read[path]
        served = lease["metadata"].get("annotations", {}).get(labels.NAMESPACES_ANNOTATION, "") if lease else ""
        is_its_own = not served or resource["metadata"]["namespace"] in served.split(",")
        if is_held and is_its_own:
            return None
        writes = (each.get("time") for each in resource["metadata"].get("managedFields", ()) if each.get("subresource"))
        renewed = _renewed_at(lease) if is_its_own else None
        since = max(
            map(datetime.fromisoformat, filter(None, [renewed, *writes, resource["metadata"]["creationTimestamp"]]))
        )
        why = "No operator serves this resource" if lease else f"The operator's Lease {path} is gone or unreadable"
        return {"reason": why, "ageSeconds": max(0, round((datetime.now(UTC) - since).total_seconds()))}

    async def _look(self, namespace: str, name: str) -> tuple[Manifest | None, bool]:
        """Returns the Lease, and whether it is being renewed."""
        try:
            lease = await self._kube.get(kinds.LEASE, namespace, name)
        except KubeError as error:
            if error.status != 403:  # uninstalling the chart takes that right away
                raise
            return None, False
        if not (lease and lease["spec"].get("holderIdentity") and (renewed := _renewed_at(lease))):
            return lease, False
        if abs((datetime.now(UTC) - datetime.fromisoformat(renewed)).total_seconds()) < LEASE_SECONDS:
            return lease, True
        await asyncio.sleep(RETRY_SECONDS + 1)  # this machine's clock may be wrong
        return lease, _renewed_at(await self._kube.get(kinds.LEASE, namespace, name)) not in (renewed, None)


def _renewed_at(lease: Manifest | None) -> str | None:
    return lease["spec"].get("renewTime") if lease else None
