"""The writes to StatefulSets and pods that are patches, since they are no part of what the spec asks for."""

import json
from dataclasses import dataclass

import msgspec

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_operator.planning.engine_sets import EngineSet
from kvpush_operator.runtime.cache import Cache
from kvpush_operator.runtime.nodes import Nodes
from kvpush_operator.views.base import Object
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet


@dataclass
class Patcher:
    kube: Kube
    cache: Cache
    nodes: Nodes

    async def resize(self, live: StatefulSet, planned: EngineSet) -> None:
        """The first ordinal and the count change in one write, or a pod would be made or stopped in between."""
        start, pods = planned.start * live.shape.pods, planned.replicas * live.shape.pods
        if start != live.spec.ordinals.start:
            await self._patch(kinds.STATEFUL_SET, live, {"spec": {"replicas": pods, "ordinals": {"start": start}}})
        elif pods != live.spec.replicas:
            await self._patch(kinds.STATEFUL_SET, live, {"spec": {"replicas": pods}})

    async def note_that_it_served(self, live: StatefulSet) -> None:
        await self._annotate(kinds.STATEFUL_SET, live, labels.HAS_SERVED_ANNOTATION, "true")

    async def note_that_it_gave_way(self, live: StatefulSet, now: str, failing_since: str | None) -> None:
        notes = {labels.GAVE_WAY_ANNOTATION: now, labels.FAILING_SINCE_ANNOTATION: failing_since or live.failing_since}
        await self._patch(kinds.STATEFUL_SET, live, {"metadata": {"annotations": notes}})

    async def mark_answering(self, router: Pod, is_answering: bool) -> None:
        if router.label(labels.ANSWERING) != (value := "true" if is_answering else ""):
            await self._patch(kinds.POD, router, {"metadata": {"labels": {labels.ANSWERING: value or None}}})

    async def annotate_topology(self, pod: Pod) -> None:
        """Copies the node's topology into the pod. The downward API shows annotations, but not a node's labels."""
        node_name, known = pod.spec.node_name, pod.topology
        if not node_name or (known and known.node == node_name) or pod.is_terminating:
            return
        if node := (await self.nodes.read([node_name]))[node_name]:
            topology = json.dumps(msgspec.to_builtins(node.topology))
            await self._annotate(kinds.POD, pod, labels.TOPOLOGY_ANNOTATION, topology)

    async def _annotate(self, kind: kinds.Kind, live: Object, name: str, value: str) -> None:
        await self._patch(kind, live, {"metadata": {"annotations": {name: value}}})

    async def _patch(self, kind: kinds.Kind, live: Object, patch: Manifest) -> None:
        """Patches that very object. With its uid in the patch, a later object of the same name is left alone."""
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": live.uid}}
        self.cache.put(kind, await self.kube.merge_patch(kind, live.metadata.namespace, live.name, patch))
