"""The checks on nodes: are there any of the kind, do they offer their devices, and does it all fit in one zone?"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kubernetes.utils.quantity import parse_quantity

from kvpush_cli.doctor.findings import Facts, Finding, Level
from kvpush_cli.doctor.needs import Needs
from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_operator.api import profiles
from kvpush_operator.api.profiles import EFA_RESOURCE, GPU_RESOURCE
from kvpush_operator.planning.observed import label

Amounts = Counter[str]  # in thousandths
MOST_NAMED = 3


def nodes(facts: Facts, needs: Needs) -> Iterator[Finding]:
    profile, pods = needs.inference.spec.profile, list(needs.pods.values())
    matching = [node for node in facts.all(kinds.NODE) if any(_selects(pod, node) for pod in pods)]
    if profile.has_gpus and not profile.instance_type:
        matching = [node for node in matching if _allocatable(node)[GPU_RESOURCE]]
    if not matching:
        wanted = ", ".join(f"{name}={value}" for name, value in pods[0].get("nodeSelector", {}).items()) or "a GPU"
        yield _shortage(facts, "Nodes", f"No node has {wanted}.", "Add such nodes: examples/eks has two ways.")
        return
    yield Finding("Nodes", Level.OK, f"{len(matching)} of the kind")
    if closed := [node for node in matching if not any(_admits(node, pod) for pod in pods)]:
        fix = "Uncordon them, or tolerate their taints in engine.podTemplate."
        yield Finding("Taints", Level.WARNING, f"Engines may not run on {_names(closed)}.", fix)
    if profile.has_gpus:
        yield _gpus(matching)
    if profile.efas:
        yield _efas(facts, matching, profile.efas)
        yield _topology(matching, profile.network_layers)
    yield _room(facts, needs, matching)


def _gpus(matching: Sequence[Manifest]) -> Finding:
    if lacking := [node for node in matching if not _allocatable(node)[GPU_RESOURCE]]:
        fix = "Install the NVIDIA device plugin, with a toleration for the nodes' taints and with MOFED off."
        return Finding("GPUs", Level.ERROR, f"No {GPU_RESOURCE} on {_names(lacking)}.", fix)
    return Finding("GPUs", Level.OK, f"{_total(matching, GPU_RESOURCE)} in all")


def _efas(facts: Facts, matching: Sequence[Manifest], per_gpu: int) -> Finding:
    if lacking := [node for node in matching if not _allocatable(node)[EFA_RESOURCE]]:
        return Finding("EFAs", Level.ERROR, f"No {EFA_RESOURCE} on {_names(lacking)}.", _efa_fix(facts, lacking))
    if short := [n for n in matching if _allocatable(n)[EFA_RESOURCE] < per_gpu * _allocatable(n)[GPU_RESOURCE]]:
        fix = "A node has only the interfaces that it was launched with. Launch it again with all of them."
        return Finding("EFAs", Level.WARNING, f"Fewer than {per_gpu} for each GPU on {_names(short)}.", fix)
    return Finding("EFAs", Level.OK, f"{_total(matching, EFA_RESOURCE)} in all")


def _efa_fix(facts: Facts, lacking: Sequence[Manifest]) -> str:
    plugins = [each for each in facts.all(kinds.DAEMON_SET) if "efa" in each["metadata"]["name"].split("-")]
    if not plugins:
        return "Install the chart aws-efa-k8s-device-plugin, with a toleration for the nodes' taints."
    for taint in (taint for node in lacking for taint in _taints(node)):
        if not any(_tolerates(plugin["spec"]["template"]["spec"], taint) for plugin in plugins):
            return (
                f"{plugins[0]['metadata']['name']} does not tolerate the taint {taint['key']}. Upgrade its chart with"
                f" --set 'tolerations[0].key={taint['key']},tolerations[0].operator=Exists'."
            )
    return "The plugin may run there, so the nodes probably have no EFA interface. Launch them with EFA enabled."


def _topology(matching: Sequence[Manifest], layers: int) -> Finding:
    if lacking := [node for node in matching if not label(node, profiles.ZONE_LABEL)]:
        fix = "Engines cannot be scheduled there. The AWS cloud controller sets it as a node joins."
        return Finding("Topology", Level.ERROR, f"No {profiles.ZONE_LABEL} label on {_names(lacking)}.", fix)
    if lacking := [node for node in matching if not label(node, profiles.NETWORK_LAYER_LABELS[layers - 1])]:
        fix = "Use a cluster placement group to keep nodes close. Pairing still follows measured latency."
        return Finding("Topology", Level.WARNING, f"No network layer labels on {_names(lacking)}.", fix)
    return Finding("Topology", Level.OK, "zone and network layer labels")


def _room(facts: Facts, needs: Needs, matching: Sequence[Manifest]) -> Finding:
    """Packs the largest engines first. The scheduler may do worse, and node affinity in a template is not read."""
    spec, own = needs.inference.spec, (needs.namespace, needs.inference.name)
    free = {node["metadata"]["name"]: _allocatable(node) for node in matching}
    for pod in facts.all(kinds.POD):
        if pod["spec"]["nodeName"] in free and (pod["metadata"]["namespace"], label(pod, labels.INSTANCE)) != own:
            free[pod["spec"]["nodeName"]].subtract(_requests(pod["spec"]))
    engines = [pod for role, pod in needs.pods.items() for _ in range(spec.desired(role))]
    engines.sort(key=lambda pod: -_requests(pod)[GPU_RESOURCE])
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


def _place(pod: Manifest, members: Sequence[Manifest], free: dict[str, Amounts]) -> bool:
    requests = _requests(pod)
    for node in members:
        room = free[node["metadata"]["name"]]
        if _selects(pod, node) and _admits(node, pod) and all(room[name] >= requests[name] for name in requests):
            room.subtract(requests)
            return True
    return False


def _shortage(facts: Facts, check: str, message: str, fix: str) -> Finding:
    if isinstance(pools := facts.lists[kinds.NODE_POOL], list) and pools:
        return Finding(check, Level.WARNING, message, "Karpenter may launch them, if a NodePool allows this type.")
    return Finding(check, Level.ERROR, message, fix)


def _selects(pod: Manifest, node: Manifest) -> bool:
    return all(label(node, name) == value for name, value in pod.get("nodeSelector", {}).items())


def _admits(node: Manifest, pod: Manifest) -> bool:
    return not node["spec"].get("unschedulable") and all(_tolerates(pod, taint) for taint in _taints(node))


def _taints(node: Manifest) -> list[Manifest]:
    return [taint for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule"]


def _tolerates(pod: Manifest, taint: Manifest) -> bool:
    return any(
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in pod.get("tolerations", ())
    )


def _requests(pod: Manifest) -> Amounts:
    resources = (container.get("resources", {}) for container in pod["containers"])
    return sum((_amounts(each.get("limits", {}) | each.get("requests", {})) for each in resources), Amounts())


def _allocatable(node: Manifest) -> Amounts:
    return _amounts(node.get("status", {}).get("allocatable", {}))


def _amounts(quantities: dict[str, str]) -> Amounts:
    return Amounts({name: int(1000 * parse_quantity(quantity)) for name, quantity in quantities.items()})


def _total(matching: Sequence[Manifest], resource: str) -> int:
    return sum(_allocatable(node)[resource] for node in matching) // 1000


def _names(some: Sequence[Manifest]) -> str:
    more = f" and {len(some) - MOST_NAMED} more" if len(some) > MOST_NAMED else ""
    return ", ".join(node["metadata"]["name"] for node in some[:MOST_NAMED]) + more
