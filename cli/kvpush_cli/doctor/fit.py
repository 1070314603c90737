"""Reads nodes and pods as the scheduler does."""

from collections import Counter
from collections.abc import Sequence

from kubernetes.utils.quantity import parse_quantity

from kvpush_common.kinds import Manifest, label

Amounts = Counter[str]  # in thousandths
MOST_NAMED = 3


def selects(pod: Manifest, node: Manifest) -> bool:
    return all(label(node, name) == value for name, value in pod.get("nodeSelector", {}).items())


def admits(node: Manifest, pod: Manifest) -> bool:
    return not node["spec"].get("unschedulable") and all(tolerates(pod, taint) for taint in taints(node))


def taints(node: Manifest) -> list[Manifest]:
    return [taint for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule"]


def tolerates(pod: Manifest, taint: Manifest) -> bool:
    return any(
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in pod.get("tolerations", ())
    )


def requests(pod: Manifest) -> Amounts:
    resources = (container.get("resources", {}) for container in pod["containers"])
    return sum((_amounts(each.get("limits", {}) | each.get("requests", {})) for each in resources), Amounts())


def allocatable(node: Manifest) -> Amounts:
    return _amounts(node.get("status", {}).get("allocatable", {}))


def _amounts(quantities: dict[str, str]) -> Amounts:
    return Amounts({name: int(1000 * parse_quantity(quantity)) for name, quantity in quantities.items()})


def total(matching: Sequence[Manifest], resource: str) -> int:
    return sum(allocatable(node)[resource] for node in matching) // 1000


def names(some: Sequence[Manifest]) -> str:
    more = f" and {len(some) - MOST_NAMED} more" if len(some) > MOST_NAMED else ""
    return ", ".join(node["metadata"]["name"] for node in some[:MOST_NAMED]) + more
