"""Treats the pairs between two nodes as evidence about each other.

A data-parallel engine has many endpoints on a node, so dozens of pairs share one *path* through the network, and each
sees few pushes. A path is judged from the pushes of all its pairs together. The evidence must come from several
endpoints on each side, where it has several, or one bad endpoint would condemn its neighbours.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from statistics import median

from kvpush_operator.pairing.pool import Pair, Pool
from kvpush_operator.pairing.sequential_test import CHANGE, SequentialTest

NodePair = tuple[str, str]
AGREEMENT = 0.75  # the share of a run's pushes that must show the change


@dataclass
class Path:
    pairs: list[Pair] = field(default_factory=list)
    cost: float = 0.0  # a logarithm, as in `costs`
    _test: SequentialTest = field(default_factory=SequentialTest)
    _run: list[tuple[Pair, float]] = field(default_factory=list)  # the pushes that the test's evidence comes from
    _failing_before: set[Pair] = field(default_factory=set)  # when a handoff last worked on it

    def add_push(self, pair: Pair, surprise: float, noise: float, paths: int) -> float | None:
        """Takes a push's pace minus the expected one. Returns by how much the whole path has changed, if it has."""
        self._run = [*self._run[len(self._run) - self._test.run :], (pair, surprise)]
        if not self._test.add(surprise, noise, paths):
            return None
        agreeing = [(each, step) for each, step in self._run if step * self._test.direction > CHANGE / 2]
        if len(agreeing) >= AGREEMENT * len(self._run) and self._is_covered_by(each for each, _ in agreeing):
            return median(step for _, step in agreeing)
        return None

    def is_broken(self, failing: Collection[Pair], has_just_worked: bool) -> bool:
        """Whether pairs all over it have begun to fail, with no handoff working since."""
        own = {pair for pair in self.pairs if pair in failing}
        self._failing_before = own if has_just_worked else self._failing_before & own
        return self._is_covered_by(own - self._failing_before)

    def _is_covered_by(self, pairs: Iterable[Pair]) -> bool:
        """Whether these pairs have two endpoints on each side, or the only one that the path has there."""
        some = list(pairs)
        return all(
            len({pair[side] for pair in some}) >= min(2, len({pair[side] for pair in self.pairs})) for side in (0, 1)
        )


def regroup(paths: dict[NodePair, Path], pool: Pool, pairs: Iterable[Pair]) -> dict[NodePair, Path]:
    """Returns the paths that several of these pairs share, with what was known of each."""
    grouped: defaultdict[NodePair, list[Pair]] = defaultdict(list)
    for pair in pairs if any(each.has_siblings for each in (*pool.prefills, *pool.decodes)) else ():
        prefill, decode = pool.prefills[pool.places[pair[0]]], pool.decodes[pool.places[pair[1]]]
        if prefill.topology.node and decode.topology.node:
            grouped[prefill.topology.node, decode.topology.node].append(pair)
    shared = {nodes: paths.get(nodes) or Path() for nodes, own in grouped.items() if len(own) > 1}
    for nodes, path in shared.items():
        path.pairs = grouped[nodes]
    return shared
