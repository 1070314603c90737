"""Reads nodes and pod specs as the scheduler does, to say how many pods have room."""

from collections import Counter
from collections.abc import Sequence

from kvpush_common.kinds import Manifest
from kvpush_common.node_rules import admits, selects
from kvpush_common.quantity import parse_quantity
from kvpush_common.text import first_few

Amounts = Counter[str]  # in thousandths


def how_many_fit(pod: Manifest, node: Manifest, held: Amounts, most: int) -> int:
    """How many such pods, up to `most`, could be placed on the node if all that ran there held only these amounts."""
    room = allocatable(node)
    room.subtract(held)
    counts = [max(0, room[name] // need) for name, need in requests(pod).items()]
    return min([most, *counts]) if selects(pod, node) and admits(node, pod) else 0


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
    return first_few([node["metadata"]["name"] for node in some])
