"""The engines that can pair with each other: one pairing key, in one zone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvpush_connector.contract import Role, Topology

Pair = tuple[str, str]  # prefill, decode


@dataclass(frozen=True)
class Member:
    name: str
    role: Role
    key: str = ""
    topology: Topology = field(default_factory=Topology)
    ranks: int = 1


@dataclass(frozen=True)
class Pool:
    name: str
    prefills: tuple[Member, ...]
    decodes: tuple[Member, ...]

    @cached_property
    def places(self) -> dict[str, int]:
        return {member.name: place for side in (self.prefills, self.decodes) for place, member in enumerate(side)}

    @cached_property
    def distances(self) -> NDArray[np.int64]:
        """How many network layers a pair does not share. One node is no nearer than its nearest layer."""
        members = (*self.prefills, *self.decodes)
        distances = np.zeros((len(self.prefills), len(self.decodes)), np.int64)
        for depth in range(1, max(len(member.topology.network_layers) for member in members) + 1):
            codes: dict[tuple[str, ...], int] = {}
            branch = np.array([codes.setdefault(m.topology.network_layers[:depth], len(codes)) for m in members])
            distances += branch[: len(self.prefills), None] != branch[len(self.prefills) :]
        return distances

    def distance(self, pair: Pair) -> int:
        return int(self.distances[self.places[pair[0]], self.places[pair[1]]])


def form_pools(members: Iterable[Member]) -> list[Pool]:
    groups: defaultdict[str, list[Member]] = defaultdict(list)
    for member in sorted(members, key=lambda member: member.name):
        groups[f"{member.key}/{member.topology.zone or ''}"].append(member)
    pools = (
        Pool(name, tuple(m for m in group if m.role is Role.PREFILL), tuple(m for m in group if m.role is Role.DECODE))
        for name, group in groups.items()
    )
    return [pool for pool in pools if pool.prefills and pool.decodes]
