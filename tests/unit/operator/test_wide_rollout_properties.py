"""Rollouts of engines of several pods, followed pod by pod: from StatefulSets and pods, through the planner, and back.

An edit may change the number of pods in an engine. At any step one pod may appear, start, go, fail or be evicted.
"""

from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_connector.shape import Shape
from kvpush_operator.plan.budgets import in_pods
from kvpush_operator.plan.engine_sets import Goal
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.rollout import next_step
from kvpush_operator.views.workloads import StatefulSet
from tests.support.wide_pods import NOW, READY, metadata, pod

STAGES = ("pending", "placed", "ready")


@st.composite
def goals(draw):
    """A revision's name is its pairing key, then its number of pods in an engine."""
    key, (surge, unavailable) = draw(st.sampled_from("ab")), draw(st.sampled_from([(0, 1), (1, 0), (1, 1), (0, 2)]))
    return {r: Goal(f"{key}{draw(st.integers(1, 3))}", key, draw(st.integers(0, 3)), surge, unavailable) for r in Role}


@dataclass
class Set:
    role: str
    revision: str
    ordinals: range = range(0)
    has_served: bool = False
    pods: dict = field(default_factory=dict)  # each one's stage, by ordinal

    def __post_init__(self):
        self.name, self.size = f"{self.role}-{self.revision}", int(self.revision[1])
        self.shape = Shape(tensor=self.size, pods=self.size)

    def view(self):
        own = metadata(self.name, self.shape, self.role, self.revision)
        own["annotations"] |= {labels.HAS_SERVED_ANNOTATION: "true"} if self.has_served else {}
        spec = {"replicas": len(self.ordinals), "ordinals": {"start": self.ordinals.start}}
        return StatefulSet.parse({"metadata": own, "spec": spec})

    def pod_views(self):
        for n, stage in self.pods.items():
            more = {
                "role": self.role,
                "revision": self.revision,
                "deletionTimestamp": NOW if stage == "going" else None,
            }
            node, status = None if stage == "pending" else "node", READY if stage == "ready" else None
            yield pod(f"{self.name}-{n}", node=node, status=status, shape=self.shape, **more)

    def serving(self):
        """Counted apart from the code under test."""
        firsts = (n for n in self.pods if n % self.size == 0)
        return sum(all(self.pods.get(first + place) == "ready" for place in range(self.size)) for first in firsts)

    def changes(self):
        """Each way in which one pod can move on. None is a pod that has gone."""
        yield from ((n, "pending") for n in self.ordinals if n not in self.pods)
        for n, stage in self.pods.items():
            if stage != "ready":
                yield n, None if stage == "going" else STAGES[STAGES.index(stage) + 1]


class Cluster:
    def __init__(self):
        self.sets = {}

    def observe(self):
        sets = self.sets.values()
        return Observed([each.view() for each in sets], [view for each in sets for view in each.pod_views()])

    def serving(self, role):
        return sum(each.serving() for each in self.sets.values() if each.role == role)

    def engines_with_nodes(self, role):
        own = (each for each in self.sets.values() if each.role == role)
        return sum(len({n // each.size for n, stage in each.pods.items() if stage != "pending"}) for each in own)

    def reconcile(self, goal):
        before = {role: self.serving(role) for role in Role}
        for planned in next_step(self.observe().engine_sets, goal):
            live = self.sets.setdefault((planned.role, planned.revision), Set(planned.role, planned.revision))
            live.ordinals = range(planned.start * live.size, (planned.start + planned.replicas) * live.size)
            live.has_served = planned.has_served
            live.pods = {n: stage if n in live.ordinals else "going" for n, stage in live.pods.items()}
        for role, own in goal.items():
            assert self.serving(role) >= min(before[role], own.least_ready)

    def run(self, goal, chance, steps, faults=0.0):
        for _ in range(steps):
            self.reconcile(goal)
            existing = [(each, n) for each in self.sets.values() for n, stage in each.pods.items() if stage != "going"]
            if existing and chance.random() < faults:
                each, n = chance.choice(existing)
                each.pods[n] = chance.choice(("going", "placed"))
            elif options := [(each, *change) for each in self.sets.values() for change in each.changes()]:
                each, n, stage = chance.choice(options)
                each.pods.update({n: stage}) if stage else each.pods.pop(n)
            elif not faults:
                return
            yield


def settled(goal):
    cluster = Cluster()
    for role, own in goal.items():
        each = cluster.sets[role, own.revision] = Set(role, own.revision, has_served=True)
        each.ordinals = range(own.desired * each.size)
        each.pods = dict.fromkeys(each.ordinals, "ready")
    return cluster


def summary(cluster):
    return {name: sorted(each.pods.values()) for name, each in cluster.sets.items() if each.pods}


chances = st.randoms(use_true_random=True)


@settings(max_examples=60)
@given(goals(), goals(), goals(), chances)
def test_it_keeps_its_limits_in_engines_and_ends_with_whole_ones(first, midway, last, chance):
    cluster = settled(first)
    for goal, steps, faults in ((midway, 25, 0.15), (last, 15, 0.15), (last, 400, 0)):
        for _ in cluster.run(goal, chance, steps, faults):
            assert len(cluster.observe().serving_engines) == sum(map(cluster.serving, Role))
    assert summary(cluster) == summary(settled(last))


@settings(max_examples=60)
@given(goals(), goals(), chances)
def test_an_engine_is_replaced_only_once_its_last_pod_has_gone(first, last, chance):
    cluster = settled(first)
    for _ in cluster.run(last, chance, 400):
        for role in Role:
            assert cluster.engines_with_nodes(role) <= max(
                first[role].desired, last[role].desired + last[role].max_surge
            )


@settings(max_examples=60)
@given(goals(), goals(), st.integers(1, 2), chances)
def test_a_budget_lets_a_drain_take_exactly_as_many_pods_as_there_are_engines_to_spare(first, last, least, chance):
    cluster = settled(first)
    for _ in cluster.run(last, chance, 20, faults=0.3):
        observed = cluster.observe()
        ready_pods = sum(each.is_ready for each in observed.pods if each.role == Role.DECODE)
        assert ready_pods - in_pods({"decode": least}, observed)["decode"] == cluster.serving(Role.DECODE) - least
