"""Groups endpoints into pools. Those in one pool share a pairing key and a zone, so they can pair."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvpush_common.plan import most_peers
from kvpush_connector.contract import Role
from kvpush_operator.engines import Endpoint

Pair = tuple[str, str]  # the names of a prefill endpoint and a decode endpoint


@dataclass(frozen=True)
class Pool:
    name: str
    prefills: tuple[Endpoint, ...]
    decodes: tuple[Endpoint, ...]

    @cached_property
    def places(self) -> dict[str, int]:
        """Each endpoint's index within its own role."""
        return {endpoint.name: place for side in (self.prefills, self.decodes) for place, endpoint in enumerate(side)}

    @cached_property
    def distances(self) -> NDArray[np.int64]:
        """For each pair, the number of network layers that it does not share.

        Sharing a node counts for nothing, because EFA within a node is unproven.
        """
        endpoints = (*self.prefills, *self.decodes)
        distances = np.zeros((len(self.prefills), len(self.decodes)), np.int64)
        for depth in range(1, max(len(endpoint.topology.network_layers) for endpoint in endpoints) + 1):
            codes: dict[tuple[str, ...], int] = {}
            branch = np.array([codes.setdefault(m.topology.network_layers[:depth], len(codes)) for m in endpoints])
            distances += branch[: len(self.prefills), None] != branch[len(self.prefills) :]
        return distances

    @cached_property
    def most_peers(self) -> int:
        prefills, decodes = {(each.ranks, each.stages) for each in self.prefills}, {each.ranks for each in self.decodes}
        return most_peers(prefills, decodes)

    def distance(self, pair: Pair) -> int:
        return self.distances.item(self.places[pair[0]], self.places[pair[1]])


def form_pools(endpoints: Iterable[Endpoint]) -> list[Pool]:
    groups: defaultdict[str, list[Endpoint]] = defaultdict(list)
    for endpoint in sorted(endpoints, key=lambda endpoint: endpoint.name):
        groups[f"{endpoint.pairing_key}/{endpoint.topology.zone or ''}"].append(endpoint)
    pools = (
        Pool(name, tuple(m for m in group if m.role is Role.PREFILL), tuple(m for m in group if m.role is Role.DECODE))
        for name, group in groups.items()
    )
    return [pool for pool in pools if pool.prefills and pool.decodes]
