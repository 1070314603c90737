"""Sends a conversation back to its decode engine, and a shared prompt to its prefill engine, as far as load allows."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kvpush_router.engines import Engine
from kvpush_router.prefixes import Prefix, PrefixMemory
from kvpush_router.routes import Route

SPARE_REQUESTS = 2
SPARE_SHARE = 0.25
MASK = 2**64 - 1


@dataclass(frozen=True)
class Wish:
    """What the caches suggest for one request."""

    tokens: int
    head: int | None = None
    conversation: int | None = None
    shared_tokens: int = 0  # that an earlier prompt began with too
    new_tokens: int = 0  # that its decode engine probably lacks
    last_decode: str | None = None


def wish_for(prefix: Prefix, tokens: int, memory: PrefixMemory) -> Wish:
    seen, decode = memory.recall(prefix)
    size, cached = max(prefix.size, 1), max(seen, prefix.history)
    # A long system prompt is shared by many conversations, and must not draw them all to one decode engine.
    continues = (
        2 * seen >= size if prefix.conversation == prefix.head else bool(prefix.history) and 2 * seen >= prefix.history
    )
    shared, new = tokens * cached // size, tokens * (size - cached) // size
    return Wish(tokens, prefix.head, prefix.conversation, shared, new, decode if continues else None)


def mean_requests(engines: Collection[Engine]) -> float:
    return sum(engine.requests for engine in engines) / len(engines)


def calm_limit(engines: Collection[Engine]) -> float:
    """With this many requests, an engine is much busier than these."""
    mean = mean_requests(engines)
    return mean + max(SPARE_REQUESTS, SPARE_SHARE * mean)


def preferred_decode(wish: Wish, shares: Mapping[Engine, float], handoff_tokens: int) -> Engine | None:
    """The first in the conversation's own order that is not much busier than the mean."""
    if not shares or (wish.conversation is None and wish.last_decode is None):
        return None
    limit = calm_limit(shares)
    calm = [engine for engine in shares if engine.requests < limit and engine.has_room(handoff_tokens)]
    for engine in calm:
        if engine.name == wish.last_decode:
            return engine
    return min(calm, key=lambda engine: _rank(wish.conversation or 0, engine, shares[engine]), default=None)


def preferred_route(wish: Wish, routes: list[Route]) -> Route:
    """Among the routes to one decode engine. A prefill engine's cache is worth a queue as long as what it holds."""
    key = wish.conversation if wish.head is None else wish.head
    shortest = min(route.prefill.handoff_tokens for route in routes)
    calm = [route for route in routes if route.prefill.handoff_tokens <= shortest + wish.shared_tokens]
    return min(calm, key=lambda route: _rank((key or 0) + 1, route.prefill, route.weight))


def _rank(key: int, engine: Engine, weight: float) -> float:
    """Weighted rendezvous hashing: each engine comes first for its share of all keys, on every router alike."""
    mixed = (key << 32 ^ engine.lot) * 0x9E3779B97F4A7C15 & MASK
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 & MASK
    mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & MASK
    return -math.log((mixed + 1) / 2**64) / weight
