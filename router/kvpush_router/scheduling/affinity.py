"""Sends a conversation back to its decode endpoint, and a shared prompt to its prefill endpoint, if load allows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.load import has_room, overload_threshold
from kvpush_router.scheduling.prefixes import Prefix, PrefixMemory

MASK = 2**64 - 1


@dataclass(frozen=True)
class Affinity:
    """What the endpoints' prefix caches probably hold of one prompt."""

    head: int | None  # see Prefix, for this and the next
    conversation: int | None
    shared_tokens: int  # that an earlier prompt began with too
    new_tokens: int  # that its decode endpoint probably lacks
    last_decode: str | None  # where the prompt that this one continues was sent


def estimate_affinity(prefix: Prefix, tokens: int, memory: PrefixMemory) -> Affinity:
    seen, decode = memory.recall(prefix)
    size, cached = max(prefix.size, 1), max(seen, prefix.history)
    # A prompt continues an earlier one only if half of it, or half of its history, was seen. Otherwise a long system
    # prompt would draw every conversation that shares it to one decode endpoint.
    earlier_part = size if prefix.conversation == prefix.head else prefix.history
    continues = bool(earlier_part) and 2 * seen >= earlier_part
    shared, new = tokens * cached // size, tokens * (size - cached) // size
    return Affinity(prefix.head, prefix.conversation, shared, new, decode if continues else None)


def preferred_decode(affinity: Affinity, shares: Mapping[Endpoint, float], handoff_tokens: int) -> Endpoint | None:
    """Returns the conversation's decode endpoint. One that is full or overloaded is skipped for its next choice."""
    if not shares or (affinity.conversation is None and affinity.last_decode is None):
        return None
    threshold = overload_threshold(shares)
    free = [decode for decode in shares if decode.requests < threshold and has_room(decode, handoff_tokens)]
    for decode in free:
        if decode.name == affinity.last_decode:
            return decode
    return min(free, key=lambda decode: _hash_order(affinity.conversation or 0, decode, shares[decode]), default=None)


def preferred_pair(affinity: Affinity, pairs: list[Pair]) -> Pair:
    """Chooses the prompt's prefill endpoint, among the pairs of one decode endpoint.

    A cache hit saves computing the shared tokens, so it is worth waiting behind that many more tokens, and no more.
    """
    key = affinity.conversation if affinity.head is None else affinity.head
    shortest_queue = min(pair.prefill.handoff_tokens for pair in pairs)
    worthwhile = [pair for pair in pairs if pair.prefill.handoff_tokens <= shortest_queue + affinity.shared_tokens]
    return min(worthwhile, key=lambda pair: _hash_order((key or 0) + 1, pair.prefill, pair.weight))


def _hash_order(key: int, endpoint: Endpoint, weight: float) -> float:
    """Weighted rendezvous hashing: each endpoint has the lowest value for its share of all keys, on every router."""
    mixed = (key << 32 ^ endpoint.name_hash) * 0x9E3779B97F4A7C15 & MASK
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 & MASK
    mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & MASK
    return -math.log((mixed + 1) / 2**64) / weight
