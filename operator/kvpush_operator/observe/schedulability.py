"""Finds out whether a new revision could be placed at all, before an old engine is stopped to make room for it.

It asks whether some zone could take one engine once the old ones had gone. It does not see GPUs that pods other than
kvpush's hold, nor the zone of a volume. When it errs, the rollout stops one step later, within `maxUnavailable`.
"""

from collections import Counter, defaultdict

from kvpush_common import fit, kinds
from kvpush_common.kube import Kube
from kvpush_connector.contract import Role
from kvpush_operator.api.profiles import ZONE_LABEL
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests.engines import build_stateful_set
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.observe.cache import Cache
from kvpush_operator.observe.observer import Observer
from kvpush_operator.plan.engine_sets import Goal, rollout_goals
from kvpush_operator.plan.observed import Observed
from kvpush_operator.revisions import is_outdated
from kvpush_operator.views.base import small_number
from kvpush_operator.views.workloads import Pins


async def unschedulable_roles(
    kube: Kube, observer: Observer, inference: Inference, observed: Observed, pins: Pins
) -> frozenset[Role]:
    """A revision with no StatefulSet yet is not judged, since the API server has not checked its template."""
    goals = rollout_goals(inference.spec).items()
    if not {(role, goal.revision) for role, goal in goals} <= {(it.role, it.revision) for it in observed.engine_sets}:
        return frozenset()
    return frozenset(
        [role for role, goal in goals if not await _fits(kube, observer, inference, observed, role, goal, pins)]
    )


async def _fits(
    kube: Kube, observer: Observer, inference: Inference, observed: Observed, role: Role, goal: Goal, pins: Pins
) -> bool:
    """True also when the question does not arise: nothing is being replaced, or a new engine has its nodes already."""
    is_replacing = any(
        each.revision != goal.revision and each.replicas for each in observed.engine_sets if each.role is role
    )
    is_placed = any(each.is_placed for each in observed.engines if (each.role, each.revision) == (role, goal.revision))
    if not goal.desired or not is_replacing or is_placed:
        return True
    pod = build_stateful_set(inference, role, 1, Installation(""), pins=pins)["spec"]["template"]["spec"]
    for volume in pod["volumes"]:
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        if claim and not await kube.get(kinds.CLAIM, inference.namespace, claim):
            return False
    nodes = await observer.nodes.matching(pod.get("nodeSelector", {}))
    held = _held_by_pods_that_stay(observer.cache, inference, observed)
    # An engine with EFAs is held to its peers' zones. For any other, or with no peers, any zone will do.
    zones = observed.zones(goal.key) if inference.spec.profile_of(role).efas else set()
    needed, room = inference.spec.role(role).shape.pods, Counter[str]()
    for node in nodes:
        room[kinds.label(node, ZONE_LABEL)] += fit.how_many_fit(pod, node, held[node["metadata"]["name"]], needed)
    return any(count >= needed for zone, count in room.items() if not zones or zone in zones)


def _held_by_pods_that_stay(cache: Cache, inference: Inference, observed: Observed) -> defaultdict[str, fit.Amounts]:
    """Sums the devices, such as GPUs, on each node."""
    # What a half-placed new engine holds is room for itself.
    movable = (each for each in observed.engines if is_outdated(inference.spec, each) or not each.is_placed)
    leaving = {pod.uid for each in movable for pod in each.pods}
    held: defaultdict[str, fit.Amounts] = defaultdict(fit.Amounts)
    for pod in (pod for key in cache.resources() for pod in cache.pods(key)):
        if pod.spec.node_name and pod.uid not in leaving and not pod.is_terminating:
            for container in pod.spec.containers:
                devices = (each for each in container.resources.limits.items() if "/" in each[0])
                held[pod.spec.node_name] += fit.amounts({name: str(small_number(count)) for name, count in devices})
    return held
