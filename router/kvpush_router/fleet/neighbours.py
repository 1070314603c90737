"""Says between which endpoints a cached prefix may move.

Each peer that an endpoint meets takes some of NIXL's peer slots for good. So in a large fleet an endpoint's neighbours
are only those that it pairs with, and a few on either side of it on a ring that every router orders alike.
"""

import copy
from collections.abc import Container, Mapping, Sequence

from kvpush_common.plan import most_peers
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair, place_on_ring


class Neighbours:
    """Finds an endpoint's when they are first asked for."""

    def __init__(
        self, endpoints: Sequence[Endpoint], pairs_from: Mapping[Endpoint, list[Pair]], unverified: Container[str]
    ) -> None:
        """`unverified` has the URLs of those that may not lend."""
        self._ring = sorted((each for each in endpoints if each.moves_prefixes), key=place_on_ring)
        self._pairs_from, self._unverified = pairs_from, unverified
        self._members: Container[Endpoint] = frozenset(endpoints)
        sizes = [each.identity.tensor_parallel_size for each in self._ring if each.identity] or [1]
        self._most = most_peers({(max(sizes), 1)}, {min(sizes)})
        self._borrowers: dict[Endpoint, dict[Endpoint, None]] = {}

    def borrowers_of(self, lender: Endpoint) -> Mapping[Endpoint, None]:
        """The usable endpoints that can take its prefixes. The lender itself may be draining."""
        if lender not in self._borrowers:
            found = self._find(lender) if lender.moves_prefixes and lender.url not in self._unverified else []
            self._borrowers[lender] = dict.fromkeys(filter(self._members.__contains__, found))
        return self._borrowers[lender]

    def within(self, members: Container[Endpoint]) -> "Neighbours":
        """The same ring, on which only these may borrow."""
        part = copy.copy(self)
        part._members, part._borrowers = members, {}
        return part

    def _find(self, lender: Endpoint) -> list[Endpoint]:
        ring = [each for each in self._ring if each is not lender and lender.can_send_kv_to(each)]
        if len(ring) < 2 * self._most:
            return ring
        place, few = sum(place_on_ring(each) < place_on_ring(lender) for each in ring), max(1, self._most // 4)
        paired = {pair.decode for pair in self._pairs_from.get(lender, ())}
        paired |= {prefill for prefill, pairs in self._pairs_from.items() if any(p.decode is lender for p in pairs)}
        return [ring[(place + step) % len(ring)] for step in range(-few, few)] + list(filter(paired.__contains__, ring))
