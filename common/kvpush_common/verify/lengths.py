"""Chooses the prompt lengths at which a pair is checked."""

from kvpush_connector.contract import Layout

SMALL_PUSH_TOKENS, LARGE_PUSH_TOKENS = 8, 500  # so that there is something to time, whatever the layout


def edge_lengths(layout: Layout) -> list[int]:
    """Returns the prompt lengths at which a transfer gains or loses a block, where a miscount would show."""
    block, chunk, window = layout.block_tokens, layout.chunk_tokens, layout.window_tokens
    lengths = _around(block, 2 * block, chunk) | _past_the_window(layout) | (_around(window) if window else set())
    lengths |= {SMALL_PUSH_TOKENS, chunk + 2 * block}  # the second has a chunk to push while the next is computed
    return sorted(length for length in lengths if length > 1)


def choose_lengths(layout: Layout, longest: int) -> tuple[list[int], list[int]]:
    """Returns the lengths to check, and the edges that are left out because they are over `longest`."""
    edges = edge_lengths(layout)
    chosen = {length for length in edges if length <= longest} | {min(LARGE_PUSH_TOKENS, longest)}
    return sorted(chosen), [length for length in edges if length > longest]


def few_lengths(layout: Layout, longest: int) -> tuple[list[int], list[int]]:
    """Is `choose_lengths` for a short check: a part of a block, whole blocks, two chunks, and past the window."""
    block = layout.block_tokens
    edges = {SMALL_PUSH_TOKENS, block + 1, 2 * block, layout.chunk_tokens + 2 * block} | _past_the_window(layout)
    return sorted({min(each, longest) for each in edges}), []


def _past_the_window(layout: Layout) -> set[int]:
    """There, the first block that is sent moves on at one kind of edge, and the last at another."""
    block, window = layout.block_tokens, layout.window_tokens
    return _around(window + 2 * block, (window // block + 3) * block) if window else set()


def _around(*edges: int) -> set[int]:
    return {edge + step for edge in edges for step in (-1, 0, 1)}
