"""Says whether selectors, node affinity and taints let a pod run on a node, as the scheduler does."""

from kvpush_common.kinds import Manifest


def selects(pod: Manifest, node: Manifest) -> bool:
    """Whether the node matches the pod's nodeSelector, and its required node affinity."""
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    if required and not any(_matches_term(term, node) for term in required.get("nodeSelectorTerms", ())):
        return False
    return bool(pod.get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items())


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


def _as_requirement(toleration: Manifest) -> Manifest:
    """Its operators are a node selector's, except that it says Equal, or nothing, for In."""
    operator = toleration.get("operator") or "Equal"
    return {"operator": "In" if operator == "Equal" else operator, "values": [toleration.get("value", "")]}


def admits(node: Manifest, pod: Manifest) -> bool:
    return not node["spec"].get("unschedulable") and all(tolerates(pod, taint) for taint in taints(node))


def taints(node: Manifest) -> list[Manifest]:
    return [taint for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule"]


def tolerates(pod: Manifest, taint: Manifest) -> bool:
    return any(
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and _holds(_as_requirement(toleration), taint.get("value", ""))
        for toleration in pod.get("tolerations", ())
    )
