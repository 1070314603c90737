"""Watches Kubernetes for the fleet's members, in EndpointSlices, and for the plan, in its ConfigMap."""

import asyncio
import logging
from collections.abc import Iterable

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.plan import config_map_name, read_plan
from kvpush_connector.contract import Role
from kvpush_router.fleet.monitor import Fleet

log = logging.getLogger(__name__)


def ready_members(slices: Iterable[Manifest]) -> dict[str, Role]:
    """Returns the role of each ready engine pod, by its URL."""
    members: dict[str, Role] = {}
    for endpoint_slice in slices:
        role = Role(endpoint_slice["metadata"]["labels"][labels.ROLE])
        ports = [port["port"] for port in endpoint_slice.get("ports") or () if port["name"] == labels.HTTP_PORT_NAME]
        for endpoint in endpoint_slice.get("endpoints") or ():
            if ports and endpoint["conditions"].get("ready"):
                address = endpoint["addresses"][0]
                members[f"http://[{address}]:{ports[0]}" if ":" in address else f"http://{address}:{ports[0]}"] = role
    return members


async def follow_cluster(namespace: str, instance: str, fleet: Fleet) -> None:
    from kvpush_common.kube import connect  # slow to import, and not needed outside Kubernetes

    def on_plan(config_maps: dict[str, Manifest]) -> None:
        fleet.set_plan(read_plan(next(iter(config_maps.values()), None)))
        if config_maps and fleet.plan is None:
            log.warning("the pairing plan is unreadable; pairing evenly")

    def on_slices(slices: dict[str, Manifest]) -> None:
        fleet.set_members(ready_members(slices.values()))

    engines = f"{labels.INSTANCE}={instance},{labels.ROLE} in ({','.join(Role)})"
    plan = f"metadata.name={config_map_name(instance)}"
    async with connect() as kube:
        await asyncio.gather(
            kube.follow(kinds.ENDPOINT_SLICE, namespace, on_slices, labelSelector=engines),
            kube.follow(kinds.CONFIG_MAP, namespace, on_plan, fieldSelector=plan),
        )
