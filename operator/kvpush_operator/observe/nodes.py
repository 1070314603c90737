"""All that the operator reads about nodes. It shares each answer for seconds, since a watch would hold every node."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kvpush_common import kinds, labels
from kvpush_common.kinds import Kind, Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.views.events import Event
from kvpush_operator.views.nodes import Node

FRESH_SECONDS = {kinds.NODE: 4, kinds.EVENT: 4, kinds.LEASE: 7}
KEPT_SECONDS = 60  # so that a Lease can be compared with its last reading
LEASE_NAMESPACE = "kube-node-lease"
# The cloud controller posts this, in the namespace default, as it deletes the Node of an instance that has gone.
DELETION_EVENT = "involvedObject.kind=Node,reason=DeletingNode,source=cloud-node-lifecycle-controller"
QUIET_SECONDS = 15  # a kubelet renews its Lease every 10 s, and Kubernetes gives up on it after 50 s


class Answer(NamedTuple):
    value: Any
    read_at: float
    first_read_at: float  # since when it has had this value


class Nodes:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._answers: dict[tuple[Kind, str], Answer] = {}  # the oldest first

    async def read(self, names: Collection[str]) -> dict[str, Node | None]:
        """Returns None for a node that has been deleted."""
        answers = await asyncio.gather(*(self._shared(kinds.NODE, name, self._node) for name in names))
        return {name: answer.value for name, answer in zip(names, answers, strict=True)}

    def expire(self, name: str | None) -> None:
        self._answers.pop((kinds.NODE, name or ""), None)

    async def matching(self, selector: Mapping[str, str]) -> list[Manifest]:
        """Lists them afresh each time, since an old engine may be stopped on the strength of this answer."""
        return (await self._kube.list(kinds.NODE, None, labelSelector=labels.as_selector(selector)))[0]

    async def was_deleted_with_its_instance(self, name: str, uid: str | None) -> bool:
        """`uid` is the deleted Node's, if it is known. A later instance can have the name of an earlier one."""
        about = (each.involved_object for each in (await self._shared(kinds.EVENT, DELETION_EVENT, self._events)).value)
        return any(each.name == name and uid in (None, each.uid) for each in about)

    async def are_all_quiet(self, names: Sequence[str]) -> bool:
        """Whether there are such nodes, and all of their kubelets have stopped renewing their Leases."""
        beats = [await self._shared(kinds.LEASE, name, self._renew_time) for name in names]
        return bool(beats) and all(each.value and each.read_at - each.first_read_at >= QUIET_SECONDS for each in beats)

    async def _shared(self, kind: Kind, name: str, read: Callable[[str], Awaitable[object]]) -> Answer:
        last = self._answers.get((kind, name))
        if last and time.monotonic() - last.read_at <= FRESH_SECONDS[kind]:
            return last
        value, now = await read(name), time.monotonic()
        answer = Answer(value, now, last.first_read_at if last and last.value == value else now)
        self._answers.pop((kind, name), None)  # so that it goes to the end
        self._answers[kind, name] = answer
        while now - self._answers[oldest := next(iter(self._answers))].read_at > KEPT_SECONDS:
            del self._answers[oldest]
        return answer

    async def _node(self, name: str) -> Node | None:
        manifest = await self._kube.get(kinds.NODE, None, name)
        return Node.parse(manifest) if manifest else None

    async def _renew_time(self, name: str) -> str | None:
        """It is by the node's clock, so it is only compared with the next."""
        lease = await self._kube.get(kinds.LEASE, LEASE_NAMESPACE, name)
        return lease.get("spec", {}).get("renewTime") if lease else None

    async def _events(self, selector: str) -> list[Event]:
        try:
            events, _ = await self._kube.list(kinds.EVENT, "default", fieldSelector=selector)
        except KubeError as error:
            if error.status != 403:  # rights that were written by hand may lack this one
                raise
            return []
        return [Event.parse(each) for each in events]
