"""Chooses which pairs to check, and at which prompt lengths."""

import random
from collections import Counter
from collections.abc import Collection, Iterable

from kvpush_connector.contract import Layout
from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.pool import Pair, form_pools

SMALL_PUSH_TOKENS, LARGE_PUSH_TOKENS = 8, 500  # so that there is something to time, whatever the layout


def possible_pairs(endpoints: Iterable[Endpoint]) -> list[Pair]:
    return [(p.name, d.name) for pool in form_pools(endpoints) for p in pool.prefills for d in pool.decodes]


def unpaired(engines: Iterable[str], pairs: Iterable[Pair]) -> list[str]:
    return sorted(set(engines).difference(*pairs))


def sample_pairs(pairs: list[Pair], in_use: Collection[Pair], most: int, chance: random.Random) -> list[Pair]:
    """Returns all the pairs, or a sample of `most` that touches as many engines as it can.

    The sample keeps to the pairs that routers use, if there are any, since each new pair takes a peer slot for good.
    """
    if len(pairs) <= most:
        return sorted(pairs)
    left = [pair for pair in pairs if pair in in_use] or list(pairs)
    chance.shuffle(left)
    chosen: list[Pair] = []
    uses = Counter[str]()
    while left and len(chosen) < most:
        chosen.append(min(left, key=lambda pair: uses[pair[0]] + uses[pair[1]]))
        left.remove(chosen[-1])
        uses.update(chosen[-1])
    return sorted(chosen)


def edge_lengths(layout: Layout) -> list[int]:
    """Returns the prompt lengths at which a transfer gains or loses a block, where a miscount would show."""
    block, chunk, window = layout.block_tokens, layout.chunk_tokens, layout.window_tokens
    edges = [block, 2 * block, chunk]
    if window:
        # Past the window, the first block that is sent moves on at one kind of edge, and the last at another.
        edges += [window, window + 2 * block, (window // block + 3) * block]
    lengths = {edge + step for edge in edges for step in (-1, 0, 1)}
    lengths |= {SMALL_PUSH_TOKENS, chunk + 2 * block}  # the second has a chunk to push while the next is computed
    return sorted(length for length in lengths if length > 1)


def choose_lengths(layout: Layout, longest: int) -> tuple[list[int], list[int]]:
    """Returns the lengths to check, and the edges that are left out because they are over `longest`."""
    edges = edge_lengths(layout)
    chosen = {length for length in edges if length <= longest} | {min(LARGE_PUSH_TOKENS, longest)}
    return sorted(chosen), [length for length in edges if length > longest]
