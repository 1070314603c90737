"""Keeps the objects on which others set counts: the InferenceRoles, and the routers' Deployment. See `counts`.

A count is written only when the spec's has been edited, or the role is autoscaled. Any other write could undo what an
HPA has just asked for.
"""

from collections.abc import Iterator

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import meta
from kvpush_operator.plan.actions import Action, Apply, Patch, PostEvent
from kvpush_operator.plan.counts import awake_counts, note_of, winning_count
from kvpush_operator.plan.observed import Observed
from kvpush_operator.views.workloads import InferenceRoleStatus


def scale_steps(written: Inference, observed: Observed) -> Iterator[Action]:
    """`written` is the resource with its spec's own counts."""
    for role in Role:
        yield from _keep_role(written, observed, role)


def _keep_role(written: Inference, observed: Observed, role: Role) -> Iterator[Action]:
    kind, name, live = kinds.INFERENCE_ROLE, meta.child_name(written, role), observed.scales.get(role)
    own, selector = written.spec.role(role), meta.selector(written, role)
    autoscaled_to = awake_counts(written.spec, observed)[role] if own.autoscaling else None
    note, spec = note_of(own.replicas, autoscaled_to), {"replicas": autoscaled_to or winning_count(own.replicas, live)}
    if live is None:
        manifest = meta.child(kind, written, name, selector, spec=spec)
        manifest["metadata"]["annotations"] = note
        yield Apply(manifest)
        return  # its arrival starts another pass
    is_noted = note.items() <= live.metadata.annotations.items()
    if is_noted and spec["replicas"] != live.spec.replicas:
        why = f"InferenceRole {name} was scaled, and is set back. Change or remove spec.{role}.autoscaling."
        yield PostEvent("ReplicasReset", why, is_warning=True)
    if not is_noted or spec["replicas"] != live.spec.replicas:
        yield Patch(kind, live, {"metadata": {"annotations": note}, "spec": spec})
    sets = [each for each in observed.engine_sets if each.role is role]
    status = {
        "replicas": sum(each.replicas for each in sets),
        "ready": sum(sum(each.ready) for each in sets),
        "selector": f"{labels.as_selector(selector)},!{labels.FOLLOWS}",
    }
    if InferenceRoleStatus.parse(status) != live.status:
        yield Patch(kind, live, {"status": status}, "/status")


def leave_count_to_others(deployment: Manifest, written: Inference) -> None:
    """Notes the spec's count on the routers' Deployment, and leaves out one that is not the spec's."""
    deployment["metadata"]["annotations"] = note_of(written.spec.router.replicas)
    if deployment["spec"]["replicas"] != written.spec.router.replicas:
        del deployment["spec"]["replicas"]
