"""Keeps the objects on which others set counts: the InferenceRoles, and the routers' Deployment. See `planning.counts`.

A count is written only when the spec's has been edited, or the role is autoscaled. Any other write could undo what an
HPA has just asked for.
"""

import logging
from dataclasses import dataclass

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import meta
from kvpush_operator.planning.counts import awake_counts, note_of, winning_count
from kvpush_operator.planning.observed import Observed
from kvpush_operator.runtime.applier import Applier
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event
from kvpush_operator.views.workloads import InferenceRoleStatus

log = logging.getLogger(__name__)


async def has_role_crd(kube: Kube, namespace: str | None) -> bool:
    """Whoever installs the CRDs and the rights apart from the chart may not have these yet. All else still works."""
    try:
        await anext(kube.pages(kinds.INFERENCE_ROLE, namespace))
    except KubeError as error:
        if error.status not in (403, 404):
            raise
        log.warning("roles have no scale subresource until this is mended, and the operator restarted: %s", error)
        return False
    return True


@dataclass
class Scales:
    kube: Kube
    cache: Cache
    applier: Applier

    async def keep(self, key: Key, written: Inference, observed: Observed) -> None:
        """`written` is the resource with its spec's own counts."""
        for role in Role:
            try:
                await self._keep_role(key, written, observed, role)
            except KubeError as error:
                if error.status != 404:  # it or its CRD has just been deleted
                    raise

    async def _keep_role(self, key: Key, written: Inference, observed: Observed, role: Role) -> None:
        kind, name, live = kinds.INFERENCE_ROLE, meta.child_name(written, role), observed.scales.get(role)
        own, selector = written.spec.role(role), meta.selector(written, role)
        autoscaled_to = awake_counts(written.spec, observed)[role] if own.autoscaling else None
        note, spec = (
            note_of(own.replicas, autoscaled_to),
            {"replicas": autoscaled_to or winning_count(own.replicas, live)},
        )
        if live is None:
            manifest = meta.child(kind, written, name, selector, spec=spec)
            manifest["metadata"]["annotations"] = note
            await self.applier.apply(key, manifest)
            return  # its arrival starts another pass
        is_noted = note.items() <= live.metadata.annotations.items()
        if is_noted and spec["replicas"] != live.spec.replicas and (resource := self.cache.resource(key)):
            message = f"InferenceRole {name} was scaled, and is set back. Change or remove spec.{role}.autoscaling."
            await post_event(self.kube, resource, "ReplicasReset", message, is_warning=True)
        if not is_noted or spec["replicas"] != live.spec.replicas:
            patch = {"metadata": {"uid": live.uid, "annotations": note}, "spec": spec}
            self.cache.put(kind, await self.kube.merge_patch(kind, key.namespace, name, patch))
        sets = [each for each in observed.engine_sets if each.role is role]
        status = {
            "replicas": sum(each.replicas for each in sets),
            "ready": sum(sum(each.ready) for each in sets),
            "selector": f"{labels.as_selector(selector)},!{labels.FOLLOWS}",
        }
        if InferenceRoleStatus.parse(status) != live.status:
            self.cache.put(kind, await self.kube.merge_patch(kind, key.namespace, name, {"status": status}, "/status"))


def leave_count_to_others(deployment: Manifest, written: Inference) -> None:
    """Notes the spec's count on the routers' Deployment, and leaves out one that is not the spec's."""
    deployment["metadata"]["annotations"] = note_of(written.spec.router.replicas)
    if deployment["spec"]["replicas"] != written.spec.router.replicas:
        del deployment["spec"]["replicas"]
