"""Reads nodes and pod specs as the scheduler does, to say where a pod could run."""

from collections import Counter
from collections.abc import Sequence

from kubernetes.utils.quantity import parse_quantity

from kvpush_common.kinds import Manifest, label

Amounts = Counter[str]  # in thousandths
MOST_NAMED = 3


def selects(pod: Manifest, node: Manifest) -> bool:
    """Whether the node matches the pod's nodeSelector, and its required node affinity."""
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    if required and not any(_matches_term(term, node) for term in required.get("nodeSelectorTerms", ())):
        return False
    return all(label(node, name) == value for name, value in pod.get("nodeSelector", {}).items())


def _matches_term(term: Manifest, node: Manifest) -> bool:
    sources = {
        "matchExpressions": node["metadata"].get("labels", {}),
        "matchFields": {"metadata.name": node["metadata"]["name"]},
    }
    results = [
        _holds(each, values.get(each["key"])) for field, values in sources.items() for each in term.get(field, ())
    ]
    return bool(results) and all(results)


def _holds(requirement: Manifest, value: str | None) -> bool:
    operator, values = requirement["operator"], requirement.get("values", [])
    if operator in ("Gt", "Lt"):
        if value is None or not all(each.isdecimal() for each in (value, values[0])):
            return False
        return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    is_met = value in values if operator in ("In", "NotIn") else value is not None
    return is_met == (operator in ("In", "Exists"))


def how_many_fit(pod: Manifest, node: Manifest, held: Amounts, most: int) -> int:
    """How many such pods, up to `most`, could be placed on the node if all that ran there held only these amounts."""
    room = allocatable(node)
    room.subtract(held)
    counts = [max(0, room[name] // need) for name, need in requests(pod).items()]
    return min([most, *counts]) if selects(pod, node) and admits(node, pod) else 0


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
    return sum((amounts(each.get("limits", {}) | each.get("requests", {})) for each in resources), Amounts())


def allocatable(node: Manifest) -> Amounts:
    return amounts(node.get("status", {}).get("allocatable", {}))


def amounts(quantities: dict[str, str]) -> Amounts:
    return Amounts({name: int(1000 * parse_quantity(quantity)) for name, quantity in quantities.items()})


def total(matching: Sequence[Manifest], resource: str) -> int:
    return sum(allocatable(node)[resource] for node in matching) // 1000


def names(some: Sequence[Manifest]) -> str:
    more = f" and {len(some) - MOST_NAMED} more" if len(some) > MOST_NAMED else ""
    return ", ".join(node["metadata"]["name"] for node in some[:MOST_NAMED]) + more
