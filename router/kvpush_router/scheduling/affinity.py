"""What the endpoints' caches hold of one prompt, and the usual placement that follows from that, if load allows."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.hash_order import HashOrder, hash_rank
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.cache_index import CacheIndex
from kvpush_router.scheduling.load import SAMPLE, has_room, is_ahead_of_siblings, overload_threshold
from kvpush_router.scheduling.prefixes import Prefix


@dataclass(frozen=True, slots=True)
class Affinity:
    """Its tokens are the router's estimates."""

    head: int | None  # see Prefix
    conversation: int | None  # its session's hash, or else its conversation's
    cached: Mapping[Endpoint, int]  # the tokens that each endpoint has, with the most first
    homes: tuple[Endpoint, ...]  # that have the prompt which this one continues, in the same order
    shared_tokens: int  # that an earlier prompt began with too
    new_tokens: int  # the rest


def estimate_affinity(prefix: Prefix, tokens: int, index: CacheIndex) -> Affinity:
    found, size = index.find(prefix), max(prefix.size, 1)
    # A long system prompt must not draw all that share it to one endpoint. So a conversation follows only its own
    # earlier turns, and a plain prompt follows another only if half of it was seen.
    if (own_anchor := prefix.own_anchor) is not None:
        homes = tuple(sorted(index.holders_of(own_anchor), key=lambda each: -found.get(each, 0)))
    else:
        homes = tuple(each for each, seen in found.items() if 2 * seen >= size)
    shared = tokens * max(next(iter(found.values()), 0), prefix.history) // size
    cached = {endpoint: tokens * seen // size for endpoint, seen in found.items()}
    key = prefix.conversation if prefix.session is None else prefix.session
    return Affinity(prefix.head, key, cached, homes, shared, tokens - shared)


def preferred_decode(affinity: Affinity, decodes: HashOrder, handoff_tokens: int) -> Endpoint | None:
    """Returns the conversation's decode endpoint. One that is full or overloaded is skipped for its next choice."""
    homes = [each for each in affinity.homes[:SAMPLE] if decodes.by_name.get(each.name) is each]
    if not decodes.endpoints or (affinity.conversation is None and not homes):
        return None
    choices = decodes.first(affinity.conversation or 0, SAMPLE)  # in a large fleet, these also stand for its load
    threshold = overload_threshold(choices)
    free = (each for each in (*homes, *choices) if each.requests < threshold and has_room(each, handoff_tokens))
    return next((each for each in free if not is_ahead_of_siblings(each)), None)


def preferred_pair(affinity: Affinity, pairs: list[Pair]) -> Pair:
    """Chooses the prompt's prefill endpoint, among the pairs of one decode endpoint.

    A cache hit saves computing its tokens, so it is worth waiting behind that many more, and no more. Between equals,
    the hash makes every router choose alike.
    """
    key = affinity.conversation if affinity.head is None else affinity.head

    def rank(pair: Pair) -> tuple[int, float]:
        wait = pair.prefill.handoff_tokens - affinity.cached.get(pair.prefill, 0)
        return wait, hash_rank((key or 0) + 1, pair.prefill, pair.weight)

    return min(pairs, key=rank)
