"""Gets the pods of one engine placed together, which Kubernetes' scheduler does not do: it places one pod at a time.

Such pods are made with a scheduling gate, and the operator lifts it.

**Near each other.** One pod goes first. The others are then held to its zone, and prefer its nearest network layer. If
the first finds no node, the others go too, so that an autoscaler sees all that is needed.

**No deadlock.** Two engines may each hold some nodes, and wait for the other's. When what others hold would complete
one of them, that one gets a *turn*. Those others lose their pods, which were serving nobody, and the new pods stay
gated until the turn is over. An engine whose turn came to nothing waits long for another, so it cannot starve the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvpush_connector.contract import Topology
from kvpush_operator.engines import Engine
from kvpush_operator.planning.problems import seconds_left
from kvpush_operator.views.nodes import Node
from kvpush_operator.views.pods import Pod

PATIENCE_SECONDS = 10  # before an engine counts as stuck. Pods that are stopping may be about to free a node
TURN_SECONDS = 60  # enough for pods to stop, and for the scheduler's longest back-off
SECONDS_BETWEEN_TURNS = 300

Nodes = Mapping[str, Node]


@dataclass(frozen=True)
class Release:
    """A pod whose gate is to be lifted, and the place of the sibling that it should be near."""

    pod: Pod
    near: Topology | None = None


@dataclass(frozen=True)
class Turn:
    engine: Engine
    to_delete: Sequence[Engine]
    freed: Sequence[Node]

    def holds_back(self, engine: Engine) -> bool:
        """Whether that engine has no node yet, and could take one of those that are being freed."""
        return not _placed(engine) and any(engine.pods[0].selects(node) for node in self.freed)


def releases(engine: Engine, nodes: Nodes) -> list[Release]:
    gated = [pod for pod in engine.pods if pod.is_gated and not pod.is_terminating]
    ahead = [pod for pod in engine.pods if not pod.is_gated and not pod.is_terminating]
    if node := next((nodes[name] for pod in ahead if (name := pod.spec.node_name or "") in nodes), None):
        return [Release(pod, node.topology) for pod in gated]
    if not ahead:
        return [Release(pod) for pod in gated[:1]]
    # Only pods with EFAs have a rule of their own that keeps them in one zone.
    return [Release(pod) for pod in gated if pod.has_efas and any(each.unschedulable_since for each in ahead)]


def next_turn(engines: Sequence[Engine], nodes: Nodes, resting: Sequence[str], now: str) -> Turn | None:
    """Takes the engines of every resource. `resting` has the uids of those that have lately had a turn."""
    stuck = [engine for engine in engines if _is_stuck_half_placed(engine, now)]
    # The one that lacks least goes first, and of those the oldest, which is the likeliest to have been serving.
    stuck.sort(key=lambda each: (_missing(each), min(pod.metadata.creation_timestamp for pod in each.pods), each.uid))
    for engine in (each for each in stuck if each.uid not in resting):
        waiting = next(pod for pod in engine.pods if pod.unschedulable_since)
        others, freed, room = list[Engine](), list[Node](), 0
        for other in (each for each in reversed(stuck) if each is not engine):
            usable = [pod for pod in _placed(other) if _could_replace(engine, waiting, pod, nodes)]
            if usable and room < _missing(engine):
                others.append(other)
                freed += [nodes[pod.spec.node_name or ""] for pod in usable]
                room += sum(max(pod.gpus, 1) // max(waiting.gpus, 1) for pod in usable)
        if room >= _missing(engine):
            turn = Turn(engine, others, freed)
            # Those with no node yet have nothing to lose, and would take the freed ones as readily.
            return Turn(engine, [*others, *filter(turn.holds_back, engines)], freed)
    return None


def _placed(engine: Engine) -> list[Pod]:
    return [pod for pod in engine.pods if pod.spec.node_name and not pod.is_terminating]


def _missing(engine: Engine) -> int:
    return engine.shape.pods - len(_placed(engine))


def _is_stuck_half_placed(engine: Engine, now: str) -> bool:
    waits = (pod.unschedulable_since for pod in engine.pods if pod.waits_for_room)
    return bool(_placed(engine)) and any(since and seconds_left(PATIENCE_SECONDS, since, now) <= 0 for since in waits)


def _could_replace(engine: Engine, waiting: Pod, other: Pod, nodes: Nodes) -> bool:
    """Whether the engine's waiting pod could run where another engine's pod does. Taints are not looked at."""
    node, own_node = nodes.get(other.spec.node_name or ""), nodes.get(_placed(engine)[0].spec.node_name or "")
    if node is None or own_node is None or node.is_unreachable or node.spec.unschedulable:
        return False
    return waiting.selects(node) and other.gpus >= waiting.gpus and node.topology.zone == own_node.topology.zone
