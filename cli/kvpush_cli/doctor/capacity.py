"""Checks the nodes: whether any match the profile, and whether the resource fits in one zone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvpush_cli.doctor import devices, node_fit
from kvpush_cli.doctor.findings import Facts, Finding, Level
from kvpush_cli.doctor.needs import Needs
from kvpush_common import fit, kinds, labels, node_rules
from kvpush_common.kinds import Manifest, label
from kvpush_operator.api import profiles
from kvpush_operator.api.profiles import GPU_RESOURCE, Profile
from kvpush_operator.views.nodes import Node


def nodes(facts: Facts, needs: Needs) -> Iterator[Finding]:
    matching = {profile: _matching(facts, profile, pods) for profile, pods in needs.profiles.items()}
    are_usable = all(matching.values())
    for profile, pods in needs.profiles.items():
        for finding in _nodes_of_one_kind(facts, profile, pods, matching[profile]):
            are_usable &= finding.level is not Level.ERROR or finding.check == "Topology"
            yield finding
    if are_usable:  # or it would say to add nodes
        by_name = {node["metadata"]["name"]: node for found in matching.values() for node in found}
        yield _room(facts, needs, list(by_name.values()))
        yield from node_fit.disk(needs, list(by_name.values()))
        yield from node_fit.spot(needs, list(by_name.values()))


def _matching(facts: Facts, profile: Profile, pods: Sequence[Manifest]) -> list[Manifest]:
    matching = [node for node in facts.all(kinds.NODE) if any(node_rules.selects(pod, node) for pod in pods)]
    if profile.has_gpus and not profile.instance_type:
        return [node for node in matching if fit.allocatable(node)[GPU_RESOURCE]]
    return matching


def _nodes_of_one_kind(
    facts: Facts, profile: Profile, pods: Sequence[Manifest], matching: Sequence[Manifest]
) -> Iterator[Finding]:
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
    if closed := [
        node for node in matching if node not in down and not any(node_rules.admits(node, pod) for pod in pods)
    ]:
        fix = "Uncordon them, or tolerate their taints in engine.podTemplate."
        yield Finding("Taints", Level.WARNING, f"Engines may not run on {fit.names(closed)}.", fix)
    yield from devices.on_nodes(facts, matching, profile)
    if profile.efas:
        yield _topology(matching, profile.network_layers)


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
    held = {node["metadata"]["name"]: fit.Amounts() for node in matching}
    for pod in facts.all(kinds.POD):
        if pod["spec"]["nodeName"] in held and (pod["metadata"]["namespace"], label(pod, labels.INSTANCE)) != own:
            held[pod["spec"]["nodeName"]] += fit.requests(pod["spec"])
    engines = [(pod, spec.role(role).shape.pods) for role, pod in needs.pods.items() for _ in range(spec.fewest(role))]
    engines.sort(key=lambda engine: -fit.requests(engine[0])[GPU_RESOURCE])
    shares_a_zone = any(profile.efas for profile in needs.profiles) or any(count > 1 for _, count in engines)
    zones = defaultdict(list)
    for node in matching:
        zones[label(node, profiles.ZONE_LABEL) if shares_a_zone else ""].append(node)
    placed = {zone: sum(_place(*each, members, held) for each in engines) for zone, members in sorted(zones.items())}
    fitting = [zone for zone, count in placed.items() if count == len(engines)]
    if not fitting:
        best = max(placed, key=lambda zone: placed[zone])
        message = f"Only {placed[best]} of {len(engines)} engines fit in {best or 'the cluster'}, which has most room."
        return _shortage(facts, "Room", message, "Add nodes there, or lower replicas or parallelism.")
    if any(0 < count < len(engines) for count in placed.values()):
        message = "The first engine may land in a zone that has no room for the rest."
        return Finding("Room", Level.WARNING, message, f"Set placement.zone to {fitting[0]}.")
    return Finding("Room", Level.OK, f"{len(engines)} engines fit in {', '.join(fitting) or 'the cluster'}")


def _place(pod: Manifest, count: int, members: Sequence[Manifest], held: dict[str, fit.Amounts]) -> bool:
    """Places all of one engine's pods, or none."""
    taken: list[fit.Amounts] = []
    for node in members:
        own = held[node["metadata"]["name"]]
        taken += [own] * fit.how_many_fit(pod, node, own, count - len(taken))
        if len(taken) == count:
            for each in taken:
                each.update(fit.requests(pod))
            return True
    return False


def _shortage(facts: Facts, check: str, message: str, fix: str) -> Finding:
    if isinstance(pools := facts.lists[kinds.NODE_POOL], list) and pools:
        return Finding(check, Level.WARNING, message, "Karpenter may launch them, if a NodePool allows this type.")
    return Finding(check, Level.ERROR, message, fix)
