"""One pass over one resource: observe, plan, apply, report. Every event, restart and drift takes this path."""

from dataclasses import dataclass, replace

from pydantic import ValidationError

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.api.status import Status
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.meta import is_owned_by
from kvpush_operator.planning.observed import Observed, pod_topology, rollout_goals, topology_annotation
from kvpush_operator.planning.problems import Problem, find_problems
from kvpush_operator.planning.revisions import pairing_key
from kvpush_operator.planning.rollout import next_step
from kvpush_operator.planning.status import Moment, build_status, invalid_status, news
from kvpush_operator.runtime.applier import Applier, NameTaken
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event, timestamp
from kvpush_operator.runtime.identities import Identities

OPTIONAL_KINDS = (kinds.DISRUPTION_BUDGET, kinds.NETWORK_POLICY)
REFUSALS = (400, 403, 422)  # the API server understood, and will say the same until someone acts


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
        uid, moment = resource["metadata"]["uid"], _moment(resource)
        try:
            inference = read_inference(resource, is_stored=True)
        except InvalidResource as error:
            await self._report(resource, moment, invalid_status(moment, self.cache.observe(key, uid), str(error)))
            return
        try:
            await self._apply(key, inference, await self._observe(key, uid))
        except (NameTaken, KubeError) as error:
            if problem := _explain(error):
                observed = await self._observe(key, uid)
                await self._report(resource, moment, build_status(moment, inference, observed, problem))
            raise
        await self._report(resource, moment, build_status(moment, inference, await self._observe(key, uid), None))

    async def _observe(self, key: Key, uid: str) -> Observed:
        observed = self.cache.observe(key, uid)
        return replace(observed, identities=await self.identities.read(key, observed))

    async def _apply(self, key: Key, inference: Inference, observed: Observed) -> None:
        goals = rollout_goals(inference.spec)
        groups = next_step(observed.groups_for_rollout(goals), goals, observed.conflict)
        current = {group.role: group.replicas for group in groups if group.revision == goals[group.role].revision}
        connector_image = observed.connector_image(pairing_key(inference.spec))
        stuck_roles = {problem.role for problem in find_problems(observed)}
        children = build_children(inference, self.installation, current, connector_image, stuck_roles)
        # Before old engines are scaled down, so that none is stopped for a revision that the API server refuses.
        for child in children:
            await self.applier.apply(key, child)
        wanted = {(child["kind"], child["metadata"]["name"]) for child in children}
        for kind in OPTIONAL_KINDS:
            for child in self.cache.all(key, kind):
                if (kind.name, child["metadata"]["name"]) not in wanted and is_owned_by(child, inference.uid):
                    await self.applier.delete(key, kind, child)
        for group in groups:
            if group.revision != goals[group.role].revision and (live := observed.stateful_set(group)):
                if not group.pods:
                    await self.applier.delete(key, kinds.STATEFUL_SET, live)
                elif group.replicas != live["spec"]["replicas"]:
                    await self._patch(kinds.STATEFUL_SET, live, {"spec": {"replicas": group.replicas}})
        for pod in observed.engine_pods:
            await self._tell_topology(pod)

    async def _tell_topology(self, pod: Manifest) -> None:
        """The downward API cannot read a node's labels, but it does follow a pod's annotations."""
        node_name, known = pod["spec"]["nodeName"], pod_topology(pod)
        if not node_name or (known and known.node == node_name) or "deletionTimestamp" in pod["metadata"]:
            return
        if node := await self.kube.get(kinds.NODE, None, node_name):
            await self._patch(kinds.POD, pod, {"metadata": {"annotations": topology_annotation(node)}})

    async def _patch(self, kind: kinds.Kind, live: Manifest, patch: Manifest) -> None:
        metadata = live["metadata"]
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": metadata["uid"]}}  # not a namesake
        self.cache.put(kind, await self.kube.merge_patch(kind, metadata["namespace"], metadata["name"], patch))

    async def _report(self, resource: Manifest, moment: Moment, status: Status) -> None:
        if status == moment.previous:
            return
        manifest = {
            "apiVersion": kinds.INFERENCE.api_version,
            "kind": kinds.INFERENCE.name,
            "metadata": {field: resource["metadata"][field] for field in ("name", "namespace", "uid")},
            "status": status.model_dump(mode="json", exclude_none=True),
        }
        self.cache.put(kinds.INFERENCE, await self.kube.apply(kinds.INFERENCE, manifest, "/status"))
        for condition in news(moment.previous, status):
            await post_event(self.kube, resource, condition.reason, condition.message, condition.type == "Degraded")


def _moment(resource: Manifest) -> Moment:
    try:
        previous = Status.model_validate(resource.get("status", {}), extra="ignore")
    except ValidationError:
        previous = Status()
    return Moment(previous, resource["metadata"]["generation"], timestamp())


def _explain(error: NameTaken | KubeError) -> Problem | None:
    if isinstance(error, NameTaken):
        return Problem("NameTaken", f"{error}. Remove it, or give this resource another name.")
    if error.status in REFUSALS or "failed to create typed patch object" in str(error):  # a misspelt field is a 500
        return Problem("ChildRefused", f"The API server refused a child: {error}")
    return None
