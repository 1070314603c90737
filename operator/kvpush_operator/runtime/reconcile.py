"""Reconciles one resource. Every event, restart and drift takes this same path.

1. Observe: read the resource and its children from the cache.
2. Plan: work out the next rollout step, and build every child's manifest.
3. Apply: write the children that differ, then shrink the old revisions.
4. Report: write the status if it has changed, and post an Event for what is new in it.

A pass keeps nothing for the next one. The writes that it makes cause the events that start the next.
"""

import json
from dataclasses import dataclass, replace

import msgspec
from pydantic import ValidationError

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.api.status import Status
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import Problem, find_problems
from kvpush_operator.planning.rollout import EngineSet, next_step, rollout_goals
from kvpush_operator.planning.status import StatusContext, build_status, changes_to_announce, invalid_status
from kvpush_operator.revisions import pairing_key
from kvpush_operator.runtime.applier import Applier, NameTaken
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event, timestamp
from kvpush_operator.runtime.identities import Identities
from kvpush_operator.views.base import Object
from kvpush_operator.views.nodes import Node
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet

OPTIONAL_KINDS = (kinds.DISRUPTION_BUDGET, kinds.NETWORK_POLICY)
REFUSED = (400, 403, 422)  # the API server will give the same answer until someone acts


@dataclass
class Reconciler:
    kube: Kube
    cache: Cache
    applier: Applier
    installation: Installation
    identities: Identities

    async def reconcile(self, key: Key) -> None:
        resource = self.cache.resource(key)
        if resource is None:
            self.applier.forget(key)
            self.identities.forget(key)
            return
        uid, context = resource["metadata"]["uid"], _status_context(resource)
        try:
            inference = read_inference(resource, is_stored=True)
        except InvalidResource as error:
            await self._report(resource, context, invalid_status(context, self.cache.observe(key, uid), str(error)))
            return
        try:
            await self._apply(key, inference, await self._observe(key, uid))
        except (NameTaken, KubeError) as error:
            if problem := _explain(error):
                observed = await self._observe(key, uid)
                await self._report(resource, context, build_status(context, inference, observed, problem))
            raise
        await self._report(resource, context, build_status(context, inference, await self._observe(key, uid), None))

    async def _observe(self, key: Key, uid: str) -> Observed:
        observed = self.cache.observe(key, uid)
        return replace(observed, identities=await self.identities.read(key, observed))

    async def _apply(self, key: Key, inference: Inference, observed: Observed) -> None:
        goals = rollout_goals(inference.spec)
        sets = next_step(observed.sets_for_rollout(goals), goals, observed.conflict)
        current = {each.role: each.replicas for each in sets if each.revision == goals[each.role].revision}
        connector_image = observed.connector_image(pairing_key(inference.spec))
        stuck_roles = {problem.role for problem in find_problems(observed)}
        children = build_children(inference, self.installation, current, connector_image, stuck_roles)
        # New children come first, so that no old engine is stopped for a revision that the API server refuses.
        for child in children:
            await self.applier.apply(key, child)
        await self._delete_unwanted(key, inference, children)
        for old in sets:
            if old.revision != goals[old.role].revision and (stateful_set := observed.stateful_set(old)):
                await self._shrink(key, stateful_set, old)
        for engine in observed.engines:
            for pod in engine.pods:
                await self._annotate_topology(pod)

    async def _delete_unwanted(self, key: Key, inference: Inference, children: list[Manifest]) -> None:
        wanted = {(child["kind"], child["metadata"]["name"]) for child in children}
        for kind in OPTIONAL_KINDS:
            for child in self.cache.all(key, kind):
                if (kind.name, child.name) not in wanted and child.is_owned_by(inference.uid):
                    await self.applier.delete(key, kind, child)

    async def _shrink(self, key: Key, stateful_set: StatefulSet, planned: EngineSet) -> None:
        """Scales an old revision's StatefulSet down, and deletes it once its last pod has gone."""
        if not planned.engines:
            await self.applier.delete(key, kinds.STATEFUL_SET, stateful_set)
        elif planned.replicas != stateful_set.spec.replicas:
            await self._patch(kinds.STATEFUL_SET, stateful_set, {"spec": {"replicas": planned.replicas}})

    async def _annotate_topology(self, pod: Pod) -> None:
        """Copies the node's topology into the pod. The downward API shows annotations, but not a node's labels."""
        node_name, known = pod.spec.node_name, pod.topology
        if not node_name or (known and known.node == node_name) or pod.is_terminating:
            return
        if node := await self.kube.get(kinds.NODE, None, node_name):
            topology = json.dumps(msgspec.to_builtins(Node.parse(node).topology))
            await self._patch(kinds.POD, pod, {"metadata": {"annotations": {labels.TOPOLOGY_ANNOTATION: topology}}})

    async def _patch(self, kind: kinds.Kind, live: Object, patch: Manifest) -> None:
        """Patches that very object. With its uid in the patch, a later object of the same name is left alone."""
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": live.uid}}
        self.cache.put(kind, await self.kube.merge_patch(kind, live.metadata.namespace, live.name, patch))

    async def _report(self, resource: Manifest, context: StatusContext, status: Status) -> None:
        if status == context.previous:
            return
        manifest = {
            "apiVersion": kinds.INFERENCE.api_version,
            "kind": kinds.INFERENCE.name,
            "metadata": {field: resource["metadata"][field] for field in ("name", "namespace", "uid")},
            "status": status.model_dump(mode="json", exclude_none=True),
        }
        self.cache.put(kinds.INFERENCE, await self.kube.apply(kinds.INFERENCE, manifest, "/status"))
        for condition in changes_to_announce(context.previous, status):
            await post_event(self.kube, resource, condition.reason, condition.message, condition.type == "Degraded")


def _status_context(resource: Manifest) -> StatusContext:
    try:
        previous = Status.model_validate(resource.get("status", {}), extra="ignore")
    except ValidationError:
        previous = Status()
    return StatusContext(previous, resource["metadata"]["generation"], timestamp())


def _explain(error: NameTaken | KubeError) -> Problem | None:
    if isinstance(error, NameTaken):
        return Problem("NameTaken", f"{error}. Remove it, or give this resource another name.")
    if error.status in REFUSED or "failed to create typed patch object" in str(error):  # a misspelt field is a 500
        return Problem("ChildRefused", f"The API server refused a child: {error}")
    return None
