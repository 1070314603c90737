"""Checks the nodes: whether any match the profile, and whether the resource fits in one zone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvpush_cli.doctor import devices
from kvpush_cli.doctor.findings import Facts, Finding, Level
from kvpush_cli.doctor.needs import Needs
from kvpush_common import fit, kinds, labels
from kvpush_common.kinds import Manifest, label
from kvpush_operator.api import profiles
from kvpush_operator.api.profiles import GPU_RESOURCE
from kvpush_operator.views.nodes import Node


def nodes(facts: Facts, needs: Needs) -> Iterator[Finding]:
    profile, pods = needs.inference.spec.profile, list(needs.pods.values())
    matching = [node for node in facts.all(kinds.NODE) if any(fit.selects(pod, node) for pod in pods)]
    if profile.has_gpus and not profile.instance_type:
        matching = [node for node in matching if fit.allocatable(node)[GPU_RESOURCE]]
    if not matching:
        wanted = ", ".join(f"{name}={value}" for name, value in pods[0].get("nodeSelector", {}).items()) or "a GPU"
        yield _shortage(facts, "Nodes", f"No node has {wanted}.", "Add such nodes: examples/eks has two ways.")
        if profile.efas:
            yield from devices.plugins_for_future_nodes(facts)
        return
    yield Finding("Nodes", Level.OK, f"{len(matching)} of the kind")
    if down := [node for node in matching if Node.parse(node).is_unreachable]:
        fix = "Repair or replace them. Do not tolerate their taints, or engines would be placed there."
        yield Finding("Node health", Level.WARNING, f"Kubernetes has lost touch with {fit.names(down)}.", fix)
    if closed := [node for node in matching if node not in down and not any(fit.admits(node, pod) for pod in pods)]:
        fix = "Uncordon them, or tolerate their taints in engine.podTemplate."
        yield Finding("Taints", Level.WARNING, f"Engines may not run on {fit.names(closed)}.", fix)
    offered = list(devices.on_nodes(facts, matching, profile))
    yield from offered
    if profile.efas:
        yield _topology(matching, profile.network_layers)
    if all(finding.level is not Level.ERROR for finding in offered):  # or it would say to add nodes
        yield _room(facts, needs, matching)


def _topology(matching: Sequence[Manifest], layers: int) -> Finding:
    if lacking := [node for node in matching if not label(node, profiles.ZONE_LABEL)]:
        fix = "Engines cannot be scheduled there. The AWS cloud controller sets it as a node joins."
        return Finding("Topology", Level.ERROR, f"No {profiles.ZONE_LABEL} label on {fit.names(lacking)}.", fix)
    if lacking := [node for node in matching if not label(node, profiles.NETWORK_LAYER_LABELS[layers - 1])]:
        fix = "Use a cluster placement group to keep nodes close. Pairing still follows measured latency."
        return Finding("Topology", Level.WARNING, f"No network layer labels on {fit.names(lacking)}.", fix)
    return Finding("Topology", Level.OK, "zone and network layer labels")


def _room(facts: Facts, needs: Needs, matching: Sequence[Manifest]) -> Finding:
    """Packs the engines onto the nodes, largest first. The scheduler may do worse."""
    spec, own = needs.inference.spec, (needs.namespace, needs.inference.name)
    free = {node["metadata"]["name"]: fit.allocatable(node) for node in matching}
    for pod in facts.all(kinds.POD):
        if pod["spec"]["nodeName"] in free and (pod["metadata"]["namespace"], label(pod, labels.INSTANCE)) != own:
            free[pod["spec"]["nodeName"]].subtract(fit.requests(pod["spec"]))
    engines = [pod for role, pod in needs.pods.items() for _ in range(spec.desired(role))]
    engines.sort(key=lambda pod: -fit.requests(pod)[GPU_RESOURCE])
    zones = defaultdict(list)
    for node in matching:
        zones[label(node, profiles.ZONE_LABEL) if spec.profile.efas else ""].append(node)
    placed = {zone: sum(_place(pod, members, free) for pod in engines) for zone, members in sorted(zones.items())}
    fitting = [zone for zone, count in placed.items() if count == len(engines)]
    if not fitting:
        best = max(placed, key=lambda zone: placed[zone])
        message = f"Only {placed[best]} of {len(engines)} engines fit in {best or 'the cluster'}, which has most room."
        return _shortage(facts, "Room", message, "Add nodes there, or lower replicas or parallelism.tensor.")
    if any(0 < count < len(engines) for count in placed.values()):
        message = "The first engine may land in a zone that has no room for the rest."
        return Finding("Room", Level.WARNING, message, f"Set placement.zone to {fitting[0]}.")
    return Finding("Room", Level.OK, f"{len(engines)} engines fit in {', '.join(fitting) or 'the cluster'}")


def _place(pod: Manifest, members: Sequence[Manifest], free: dict[str, fit.Amounts]) -> bool:
    requests = fit.requests(pod)
    for node in members:
        room = free[node["metadata"]["name"]]
        if fit.selects(pod, node) and fit.admits(node, pod) and all(room[name] >= requests[name] for name in requests):
            room.subtract(requests)
            return True
    return False


def _shortage(facts: Facts, check: str, message: str, fix: str) -> Finding:
    if isinstance(pools := facts.lists[kinds.NODE_POOL], list) and pools:
        return Finding(check, Level.WARNING, message, "Karpenter may launch them, if a NodePool allows this type.")
    return Finding(check, Level.ERROR, message, fix)
