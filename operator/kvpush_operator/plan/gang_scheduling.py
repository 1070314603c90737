"""Gets the pods of one engine placed together, which Kubernetes' scheduler does not do: it places one pod at a time.

Such pods are made with a scheduling gate, and the operator lifts it.

**Near each other.** One pod goes first. The others are then held to its zone, and prefer its nearest network layer. If
the first finds no node, the others go too, so that an autoscaler sees all that is needed.

**No deadlock.** Two engines may each hold some nodes, and wait for the other's. Or one that can never be completed may
hold the nodes of a smaller one. When what half-placed engines hold would complete a waiting engine, that one gets a
*turn*, unless they have a higher priority. Those others lose their pods, which were serving nobody, and the new pods
stay gated until the turn is over. An engine whose turn came to nothing waits long for another, so it cannot starve the
rest.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kvpush_common import labels
from kvpush_connector.contract import Topology
from kvpush_operator.engines import Engine, EngineKey
from kvpush_operator.plan.problems import seconds_left
from kvpush_operator.views.nodes import Node
from kvpush_operator.views.pods import Pod

PATIENCE_SECONDS = 10  # before an engine counts as stuck. Pods that are stopping may be about to free a node
TURN_SECONDS = 60  # enough for pods to stop, and for the scheduler's longest back-off
SECONDS_BETWEEN_TURNS = 300

Nodes = Mapping[str, Node]


@dataclass(frozen=True)
class Turn:
    engine: Engine
    to_delete: Sequence[Engine]
    freed: Sequence[Node]

    def holds_back(self, engine: Engine) -> bool:
        """Whether that engine has gates and no node yet, and could take one of those that are being freed."""
        is_rival = engine.shape.pods > 1 and engine.key != self.engine.key and not _placed(engine)
        return is_rival and engine.priority <= self.engine.priority and any(map(engine.pods[0].may_run_on, self.freed))


@dataclass(frozen=True)
class GangSteps:
    """What is to happen to pods now, by their uids."""

    to_release: Mapping[str, Topology | None] = field(default_factory=dict)  # with the place to be near
    to_delete: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.to_release or self.to_delete)

    def among(self, pods: Sequence[Pod]) -> "GangSteps":
        uids = {pod.uid for pod in pods}
        return GangSteps({uid: near for uid, near in self.to_release.items() if uid in uids}, self.to_delete & uids)


class GangScheduler:
    """Gives one turn at a time, over all resources."""

    def __init__(self) -> None:
        self._turn: Turn | None = None
        self._turn_began: dict[EngineKey, float] = {}

    def update(self, engines: Sequence[Engine], nodes: Nodes, clock: float, now: str) -> GangSteps:
        """An engine that must make way has no gate lifted until its pods are stopping."""
        waiting = [engine for engine in engines if not engine.is_placed]
        self._turn_began = {key: at for key, at in self._turn_began.items() if clock < at + SECONDS_BETWEEN_TURNS}
        if self._turn and self._is_over(self._turn, waiting, clock):
            self._turn = None
        if not self._turn and (turn := next_turn(engines, nodes, self._turn_began, now)):
            self._turn, self._turn_began[turn.engine.key] = turn, clock
        turn = self._turn
        doomed = {pod.uid for engine in (turn.to_delete if turn else ()) for pod in engine.pods if not pod.is_gated}
        staying = {pod.uid for engine in waiting for pod in engine.pods if not pod.is_terminating}
        making_way = {engine.key for engine in waiting if any(pod.uid in doomed & staying for pod in engine.pods)}
        free = (each for each in waiting if each.key not in making_way and not (turn and turn.holds_back(each)))
        to_release = {uid: near for engine in free for uid, near in releases(engine, nodes).items()}
        return GangSteps(to_release, frozenset(doomed & staying))

    def _is_over(self, turn: Turn, waiting: Sequence[Engine], clock: float) -> bool:
        if all(engine.key != turn.engine.key for engine in waiting):
            self._turn_began.pop(turn.engine.key, None)  # it worked, so there is no need to rest
            return True
        return clock > self._turn_began.get(turn.engine.key, 0) + TURN_SECONDS


def releases(engine: Engine, nodes: Nodes) -> dict[str, Topology | None]:
    """Returns the pods whose gates are to be lifted, by uid, each with the place of the sibling to be near."""
    gated = [pod for pod in engine.pods if pod.is_gated and not pod.is_terminating]
    ahead = [pod for pod in engine.pods if not pod.is_gated and not pod.is_terminating]
    if node := next((nodes[name] for pod in ahead if (name := _node(pod)) in nodes), None):
        return {pod.uid: node.topology for pod in gated}
    if not ahead:
        return {pod.uid: None for pod in gated[:1]}
    # Only pods with EFAs have a rule of their own that keeps them in one zone.
    return {pod.uid: None for pod in gated if pod.has_efas and any(each.unschedulable_since for each in ahead)}


def next_turn(engines: Sequence[Engine], nodes: Nodes, resting: Collection[EngineKey], now: str) -> Turn | None:
    """Takes the engines of every resource. `resting` has those that have lately had a turn."""
    stuck = [engine for engine in engines if _is_stuck(engine, now)]
    # Within a priority, the one that lacks least goes first, and of those the oldest, which may have been serving.
    stuck.sort(
        key=lambda each: (
            -each.priority,
            _missing(each),
            min(pod.metadata.creation_timestamp for pod in each.pods),
            each.uid,
        )
    )
    held = [(each, pod, nodes[at]) for each in reversed(stuck) for pod in _placed(each) if (at := _node(pod)) in nodes]
    for engine in (each for each in stuck if held and each.key not in resting):
        waiting = next(pod for pod in engine.pods if pod.unschedulable_since)
        for zone in _zones_open_to(engine, engines, nodes):
            others, freed, room = dict[EngineKey, Engine](), list[Node](), 0
            for other, pod, node in held:
                is_usable = pod.gpus >= waiting.gpus and node.topology.zone == zone and waiting.may_run_on(node)
                may_take = other is not engine and other.priority <= engine.priority
                if is_usable and may_take and (room < _missing(engine) or other.key in others):
                    others[other.key] = other
                    freed.append(node)
                    room += max(pod.gpus, 1) // max(waiting.gpus, 1)
            if room >= _missing(engine):
                turn = Turn(engine, list(others.values()), freed)
                # Those with no node yet have nothing to lose, and would take the freed ones as readily.
                return Turn(engine, [*turn.to_delete, *filter(turn.holds_back, engines)], freed)
    return None


def _zones_open_to(engine: Engine, engines: Sequence[Engine], nodes: Nodes) -> list[str | None]:
    """An engine stays in the zone of its own pods. With none placed, one with EFAs must join its peers."""

    def pool(pod: Pod) -> tuple[str, ...]:
        return pod.metadata.namespace, pod.label(labels.INSTANCE), pod.pairing_key

    first = engine.pods[0]
    own = [nodes[_node(pod)].topology for pod in _placed(engine) if _node(pod) in nodes]
    peers = (pod for each in engines for pod in _placed(each) if first.has_efas and pool(pod) == pool(first))
    places = own or [place for pod in peers if (place := pod.topology)] or [node.topology for node in nodes.values()]
    return list(dict.fromkeys(place.zone for place in places))


def _node(pod: Pod) -> str:
    return pod.spec.node_name or ""


def _placed(engine: Engine) -> list[Pod]:
    return [pod for pod in engine.pods if pod.spec.node_name and not pod.is_terminating]


def _missing(engine: Engine) -> int:
    return engine.shape.pods - len(_placed(engine))


def _is_stuck(engine: Engine, now: str) -> bool:
    waits = (pod.unschedulable_since for pod in engine.pods if pod.waits_for_room)
    return any(since and seconds_left(PATIENCE_SECONDS, since, now) <= 0 for since in waits)
