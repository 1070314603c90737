"""Watches Kubernetes for the fleet's members and the other routers, in EndpointSlices, and for the plan."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.plan import config_map_name, read_plan
from kvpush_common.urls import http_url
from kvpush_connector.contract import Role
from kvpush_router.fleet.intent import Intent
from kvpush_router.fleet.monitor import Fleet

log = logging.getLogger(__name__)

PORT_NAMES = labels.http_ports(labels.MOST_POD_ENDPOINTS).keys()  # a pod has one port for each of its endpoints


class Membership:
    """Decides which engine pods are members. A pod joins when it is Ready, and stays until it terminates.

    Kubernetes marks a pod as not ready when its node cannot reach the API server, though the engine may be well. So
    once a pod has joined, only the router's own polls decide whether it gets requests.
    """

    def __init__(self) -> None:
        self._joined: set[tuple[str, str | None]] = set()  # each with its pod's uid, since an address can be reused

    def update(self, slices: Iterable[Manifest]) -> dict[str, Role]:
        """Returns the role of each member, by its URL."""
        members: dict[tuple[str, str | None], Role] = {}
        for endpoint_slice, endpoint, url in _engines_in(slices):
            pod, conditions = (url, endpoint.get("targetRef", {}).get("uid")), endpoint["conditions"]
            if not conditions.get("terminating") and (conditions.get("ready") or pod in self._joined):
                members[pod] = Role(kinds.label(endpoint_slice, labels.ROLE))
        self._joined = set(members)
        return {url: role for (url, _), role in members.items()}


def intent_in(slices: Collection[Manifest]) -> Intent:
    """Kubernetes copies a Service's labels to its slices."""

    def has(label: str) -> bool:
        return any(kinds.label(each, label) for each in slices)

    unverified, shares = set[str](), dict[str, int]()
    for endpoint_slice, endpoint, url in _engines_in(slices):
        # A pod's name ends with its revision and its ordinal.
        revision = endpoint.get("targetRef", {}).get("name", "").rpartition("-")[0].rpartition("-")[2]
        unverified |= {url} if kinds.label(endpoint_slice, labels.UNVERIFIED_PREFIX + revision) else set()
        if (share := kinds.label(endpoint_slice, labels.SHARE_PREFIX + revision)).isdecimal():
            shares[url] = int(share)
    roles = {Role(kinds.label(each, labels.ROLE)) for each in slices if kinds.label(each, labels.CANARY)}
    canary = max((kinds.label(each, labels.CANARY) for each in slices), default="")
    states = has(labels.SUSPENDED), has(labels.ASLEEP), has(labels.ONE_ROLE)
    return Intent(*states, frozenset(unverified), shares, canary, frozenset(roles))


def _engines_in(slices: Iterable[Manifest]) -> Iterator[tuple[Manifest, Manifest, str]]:
    """Yields each URL, after its slice and its entry there."""
    for endpoint_slice in slices:
        ports = [port["port"] for port in endpoint_slice.get("ports") or () if port["name"] in PORT_NAMES]
        for endpoint, port in itertools.product(endpoint_slice.get("endpoints") or (), ports):
            yield endpoint_slice, endpoint, http_url(endpoint["addresses"][0], port)


def routers_in(slices: Iterable[Manifest]) -> dict[str, bool]:
    """Returns whether each is ready, by the URL of its plain port. One that drains is listed too."""
    routers = {}
    for endpoint_slice in slices:
        for endpoint, port in itertools.product(
            endpoint_slice.get("endpoints") or (), endpoint_slice.get("ports") or ()
        ):
            number = labels.MONITORING_PORT if port["name"] == labels.HTTPS_PORT_NAME else port["port"]
            routers[http_url(endpoint["addresses"][0], number)] = bool(endpoint["conditions"].get("ready"))
    return routers


async def follow_cluster(
    namespace: str, instance: str, fleet: Fleet, on_routers: Callable[[dict[str, bool]], None] | None
) -> None:
    from kvpush_common.kube import connect  # slow to import, and not needed outside Kubernetes

    def on_plan(config_maps: dict[str, Manifest]) -> None:
        fleet.set_plan(read_plan(next(iter(config_maps.values()), None)))
        if config_maps and fleet.plan is None:
            log.warning("the pairing plan is unreadable; pairing evenly")

    def on_slices(slices: dict[str, Manifest]) -> None:
        fleet.set_members(membership.update(slices.values()), intent_in(slices.values()))

    membership = Membership()
    engines = f"{labels.INSTANCE}={instance},{labels.ROLE} in ({','.join(Role)})"
    routers = labels.as_selector(labels.of_role(instance, labels.ROUTER_ROLE))
    plan = f"metadata.name={config_map_name(instance)}"
    async with connect() as kube:
        watches = [
            kube.follow(kinds.ENDPOINT_SLICE, namespace, on_slices, labelSelector=engines),
            kube.follow(kinds.CONFIG_MAP, namespace, on_plan, fieldSelector=plan),
        ]
        if on_routers:
            watches.append(
                kube.follow(
                    kinds.ENDPOINT_SLICE,
                    namespace,
                    lambda it: on_routers(routers_in(it.values())),
                    labelSelector=routers,
                )
            )
        await asyncio.gather(*watches)
