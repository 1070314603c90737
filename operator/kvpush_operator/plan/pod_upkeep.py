"""The patches that keep pods placed, placeable and informed. None depends on the spec."""

import json
from collections.abc import Iterator

import msgspec

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Topology
from kvpush_operator.api.profiles import NETWORK_LAYER_LABELS, ZONE_LABEL
from kvpush_operator.engines import Engine
from kvpush_operator.plan.actions import Action, Patch, Steps, annotate
from kvpush_operator.plan.inputs import Inputs
from kvpush_operator.views.pods import Pod, Toleration

EVICTING_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
LAYER_WEIGHTS = (100, 30, 10, 3)  # the nearest first


def pod_upkeep(inputs: Inputs) -> Iterator[Steps]:
    """Each patch stands alone, since a policy that refuses one must not keep the other pods gated."""
    observed, reachability = inputs.observed, inputs.observed.reachability
    for pod in observed.pods:
        if reachability.is_cut_off(pod) and not pod.is_terminating and pod.uid not in reachability.lost:
            yield Steps(_keep_from_eviction(pod))
    for engine in observed.engines:
        for pod in engine.pods:
            if pod.is_gated and pod.uid in inputs.gang.to_release:
                yield Steps([_lift_gate(engine, pod, inputs.gang.to_release[pod.uid])])
            # The downward API shows a pod its annotations, but not its node's labels.
            if lacks_topology(pod) and (node := inputs.nodes.get(pod.spec.node_name or "")):
                topology = json.dumps(msgspec.to_builtins(node.topology))
                yield Steps(annotate(kinds.POD, pod, labels.TOPOLOGY_ANNOTATION, topology), is_for_spec=True)
    if inputs.due_restarts is not None:
        for engine in observed.serving_engines:  # the status and the alerts show this until the restart
            due = inputs.due_restarts.get(engine.run)
            yield Steps(annotate(kinds.POD, engine.pods[0], labels.RESTART_DUE_ANNOTATION, due.harm if due else None))


def lacks_topology(pod: Pod) -> bool:
    if pod.is_router or pod.is_terminating or not pod.spec.node_name:
        return False
    return (known := pod.topology) is None or known.node != pod.spec.node_name


def _keep_from_eviction(pod: Pod) -> list[Action]:
    """Stops Kubernetes from evicting the pod five minutes after its node became unreachable, even if it serves."""

    def without_limit(each: Toleration) -> Toleration:
        return msgspec.structs.replace(each, toleration_seconds=None) if each.key in EVICTING_TAINTS else each

    if (tolerations := tuple(map(without_limit, pod.spec.tolerations))) == pod.spec.tolerations:
        return []
    return [Patch(kinds.POD, pod, {"spec": {"tolerations": msgspec.to_builtins(tolerations)}})]


def _lift_gate(engine: Engine, pod: Pod, near: Topology | None) -> Patch:
    """Kubernetes lets a pod's node selection be narrowed for as long as it is gated."""
    own = pod.spec
    spec: Manifest = {"schedulingGates": [{"name": g.name} for g in own.scheduling_gates if g.name != labels.GATE]}
    if near and near.zone and ZONE_LABEL not in own.node_selector:
        spec["nodeSelector"] = {ZONE_LABEL: near.zone}
    if near and near.network_layers:
        nearest_first = reversed(list(zip(NETWORK_LAYER_LABELS, near.network_layers, strict=False)))
        terms = [
            {
                "weight": weight,
                "preference": {"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]},
            }
            for weight, (label, value) in zip(LAYER_WEIGHTS, nearest_first, strict=False)
        ]
        preferred = [*own.affinity.node_affinity.preferred_during_scheduling_ignored_during_execution, *terms]
        spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    added = {labels.ENGINE: engine.name, **({} if pod.name == engine.name else {labels.FOLLOWS: "true"})}
    return Patch(kinds.POD, pod, {"metadata": {"labels": added}, "spec": spec})
