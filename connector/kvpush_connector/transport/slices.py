"""Cuts a write into slices that are small enough to show progress on a slow link, and to share the send queue."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvpush_connector.handoff.messages import Blocks
from kvpush_connector.transport.agent import BlockShape

# A slice keeps within all three, but always holds at least one piece.
MAX_BYTES = 8 * 2**20
MAX_TOKENS = 256
MAX_DESCRIPTORS = 512


@dataclass(frozen=True)
class Piece:
    """The least that can be written: one block, or one group's Mamba state."""

    group: int
    source: tuple[int, ...]
    target: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    source: Blocks
    target: Blocks
    pieces: int
    descriptors: int


def cut_into_pieces(source: Blocks, target: Blocks, shapes: Sequence[BlockShape]) -> deque[Piece]:
    """Matches each target block with its source. The targets get the last blocks, since decode has the rest cached."""
    if not len(source) == len(target) == len(shapes):
        raise ValueError(f"decode registered {len(target)} cache groups, and prefill has {len(shapes)}")
    pieces: deque[Piece] = deque()
    for group, (ours, theirs, shape) in enumerate(zip(source, target, shapes, strict=True)):
        if shape.holds_state:
            pieces += [Piece(group, ours, theirs)] if theirs else []
        elif len(theirs) > len(ours):
            raise ValueError(f"decode registered {len(theirs)} blocks, and prefill has only {len(ours)}")
        else:
            pairs = zip(ours[len(ours) - len(theirs) :], theirs, strict=True)
            pieces += [Piece(group, (one,), (other,)) for one, other in pairs]
    return pieces


def first_slice(pieces: Iterable[Piece], shapes: Sequence[BlockShape], most_descriptors: int) -> Slice:
    """Takes as many of the first pieces as fit in one slice, from any cache groups."""
    source: list[list[int]] = [[] for _ in shapes]
    target: list[list[int]] = [[] for _ in shapes]
    count = size = descriptors = 0
    for piece in pieces:
        shape, blocks = shapes[piece.group], len(piece.target)
        size += shape.size * blocks
        tokens = (len(target[piece.group]) + blocks) * shape.tokens
        is_too_many = descriptors + shape.descriptors * blocks > most_descriptors
        if count and (is_too_many or size > MAX_BYTES or tokens > MAX_TOKENS):
            break
        source[piece.group] += piece.source
        target[piece.group] += piece.target
        count, descriptors = count + 1, descriptors + shape.descriptors * blocks
    return Slice(tuple(map(tuple, source)), tuple(map(tuple, target)), count, descriptors)
