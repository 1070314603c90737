"""Reads nodes by name, and shares each answer for a few seconds. A watch would hold every node of the cluster."""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvpush_common import kinds
from kvpush_common.kube import Kube
from kvpush_operator.views.nodes import Node

FRESH_SECONDS = 4
LEASE_NAMESPACE = "kube-node-lease"
LEASE_FRESH_SECONDS = 7
QUIET_SECONDS = 15  # a kubelet renews its Lease every 10 s, and Kubernetes gives up on it after 50 s


class Heartbeat(NamedTuple):
    renew_time: str | None  # by the node's clock, so it is only compared with the next
    first_read_at: float
    last_read_at: float


class Nodes:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._known: dict[str, tuple[Node | None, float]] = {}
        self._heartbeats: dict[str, Heartbeat] = {}

    async def read(self, names: Collection[str]) -> dict[str, Node | None]:
        """Returns None for a node that has been deleted."""
        return dict(zip(names, await asyncio.gather(*map(self._read_one, names)), strict=True))

    def expire(self, name: str | None) -> None:
        self._known.pop(name or "", None)

    async def are_all_quiet(self, names: Sequence[str]) -> bool:
        """Whether there are such nodes, and all of their kubelets have stopped renewing their Leases."""
        beats = [await self._heartbeat(name) for name in names]
        return bool(beats) and all(b.renew_time and b.last_read_at - b.first_read_at >= QUIET_SECONDS for b in beats)

    async def _heartbeat(self, name: str) -> Heartbeat:
        beat = self._heartbeats.get(name)
        if beat is None or time.monotonic() - beat.last_read_at > LEASE_FRESH_SECONDS:
            lease, now = await self._kube.get(kinds.LEASE, LEASE_NAMESPACE, name), time.monotonic()
            renewed = (lease or {}).get("spec", {}).get("renewTime")
            beat = Heartbeat(renewed, beat.first_read_at if beat and beat.renew_time == renewed else now, now)
            recent = {other: each for other, each in self._heartbeats.items() if now - each.last_read_at < 60}
            self._heartbeats = recent | {name: beat}
        return beat

    async def _read_one(self, name: str) -> Node | None:
        node, read_at = self._known.get(name, (None, None))
        if read_at is None or time.monotonic() - read_at > FRESH_SECONDS:
            manifest = await self._kube.get(kinds.NODE, None, name)
            node, now = Node.parse(manifest) if manifest else None, time.monotonic()
            self._known = {other: known for other, known in self._known.items() if now - known[1] <= FRESH_SECONDS}
            self._known[name] = node, now
        return node
