"""Sends a conversation back to its decode endpoint, and a shared prompt to its prefill endpoint, if load allows."""

from dataclasses import dataclass

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.hash_order import HashOrder, hash_rank
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.load import SAMPLE, has_room, is_ahead_of_siblings, overload_threshold
from kvpush_router.scheduling.prefixes import Prefix, PrefixMemory


@dataclass(frozen=True)
class Affinity:
    """What the endpoints' prefix caches probably hold of one prompt."""

    head: int | None  # see Prefix
    conversation: int | None  # its session's hash, or else its conversation's
    shared_tokens: int  # that an earlier prompt began with too
    new_tokens: int  # that its decode endpoint probably lacks
    last_decode: str | None  # where the prompt that this one continues was sent


def estimate_affinity(prefix: Prefix, tokens: int, memory: PrefixMemory) -> Affinity:
    seen, decode = memory.recall(prefix)
    size, cached = max(prefix.size, 1), max(seen, prefix.history)
    # A long system prompt must not draw all that share it to one decode endpoint. So a conversation follows only its
    # own earlier turns, and a plain prompt follows another only if half of it was seen.
    if prefix.own_key is not None:
        decode = memory.decode_of(prefix.own_key)
    elif 2 * seen < size:
        decode = None
    shared, new = tokens * cached // size, tokens * (size - cached) // size
    return Affinity(prefix.head, prefix.conversation if prefix.session is None else prefix.session, shared, new, decode)


def preferred_decode(affinity: Affinity, decodes: HashOrder, handoff_tokens: int) -> Endpoint | None:
    """Returns the conversation's decode endpoint. One that is full or overloaded is skipped for its next choice."""
    if not decodes.endpoints or (affinity.conversation is None and affinity.last_decode is None):
        return None
    choices = decodes.first(affinity.conversation or 0, SAMPLE)  # in a large fleet, these also stand for its load
    threshold = overload_threshold(choices)
    if last := decodes.by_name.get(affinity.last_decode or ""):
        choices = [last, *choices]
    free = (each for each in choices if each.requests < threshold and has_room(each, handoff_tokens))
    return next((each for each in free if not is_ahead_of_siblings(each)), None)


def preferred_pair(affinity: Affinity, pairs: list[Pair]) -> Pair:
    """Chooses the prompt's prefill endpoint, among the pairs of one decode endpoint.

    A cache hit saves computing the shared tokens, so it is worth waiting behind that many more tokens, and no more.
    """
    key = affinity.conversation if affinity.head is None else affinity.head
    shortest_queue = min(pair.prefill.handoff_tokens for pair in pairs)
    worthwhile = [pair for pair in pairs if pair.prefill.handoff_tokens <= shortest_queue + affinity.shared_tokens]
    return min(worthwhile, key=lambda pair: hash_rank((key or 0) + 1, pair.prefill, pair.weight))
