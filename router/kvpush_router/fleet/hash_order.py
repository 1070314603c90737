"""Weighted rendezvous hashing: for any key, an order of the endpoints that is the same on every router.

Each endpoint comes first for its weight's share of all keys.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvpush_router.fleet.endpoint import Endpoint

MASK = 2**64 - 1


def hash_rank(key: int, endpoint: Endpoint, weight: float) -> float:
    """The endpoint's place for this key. The lowest comes first."""
    return -math.log(_uniform(key, endpoint.name_hash)) / weight


class HashOrder:
    """Ranks many endpoints at once, in nearly the time that a few take."""

    def __init__(self, weights: Mapping[Endpoint, float]) -> None:
        self.endpoints = list(weights)
        self.by_name: dict[str, Endpoint] = {endpoint.name: endpoint for endpoint in weights}
        self._hashes = np.array([endpoint.name_hash for endpoint in weights], np.uint64)
        self._weights = np.array(list(weights.values()))

    def first(self, key: int, count: int) -> list[Endpoint]:
        if len(self.endpoints) < 2:
            return self.endpoints
        ranks = -np.log(_uniform(key, self._hashes)) / self._weights
        return [self.endpoints[place] for place in ranks.argsort()[:count].tolist()]


def _uniform(key: int, name_hashes: Any) -> Any:
    """Mixes a key with one hash, or with an array of them, into a number above 0 and up to 1."""
    mixed = (key << 32 & MASK ^ name_hashes) * 0x9E3779B97F4A7C15 & MASK
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 & MASK
    mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & MASK
    return (mixed + 1.0) / 2.0**64
