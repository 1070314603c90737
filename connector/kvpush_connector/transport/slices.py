"""Cuts a write into slices, whose size follows the link's measured rate.

A large slice spreads the Python of one post over many bytes. A small one shows progress on a slow link, and lets a
short prompt pass a long one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvpush_connector.handoff.messages import Blocks
from kvpush_connector.transport.agent import BlockShape

SLICE_SECONDS = 0.002  # of the link's time
# On a slow link, or a busy host, a slice is this large all the same, unless it would then take longer than this.
WORTHWHILE_BYTES, LONGEST_SLICE_SECONDS = 8 * 2**20, 0.25
FIRST_SLICE_BYTES = 2**18  # before anything is known of the link
RATE_MEMORY = 0.75  # how much of its weight each slice keeps when the next one lands


class Rate:
    """A link's rate over its last few slices. Each counts by its time, so a probe hardly moves it."""

    def __init__(self) -> None:
        self._size = self._seconds = 0.0

    def add(self, size: int, seconds: float) -> None:
        self._size, self._seconds = RATE_MEMORY * self._size + size, RATE_MEMORY * self._seconds + seconds

    def seconds_for(self, size: int) -> float:
        return size * self._seconds / self._size if self._size else math.inf

    @property
    def slice_bytes(self) -> float:
        if not self._seconds:
            return FIRST_SLICE_BYTES
        rate = self._size / self._seconds
        return max(rate * SLICE_SECONDS, min(WORTHWHILE_BYTES, rate * LONGEST_SLICE_SECONDS))


@dataclass(frozen=True)
class Slice:
    source: Blocks
    target: Blocks
    size: int
    descriptors: int


class Unposted:
    """The blocks of one write that no slice has taken yet."""

    def __init__(self, source: Blocks, target: Blocks, shapes: Sequence[BlockShape]) -> None:
        """Raises ValueError if the two engines' blocks do not match."""
        if not len(source) == len(target) == len(shapes):
            raise ValueError(f"decode registered {len(target)} cache groups, and prefill has {len(shapes)}")
        for ours, theirs, shape in zip(source, target, shapes, strict=True):
            # Decode may have one more slot for a state than prefill has states. It computes that one itself.
            if len(theirs) > len(ours) + shape.holds_state:
                raise ValueError(f"decode registered {len(theirs)} blocks, and prefill has only {len(ours)}")
        # The targets get the last blocks, since decode has the rest cached.
        self._source = [ours[max(0, len(ours) - len(theirs)) :] for ours, theirs in zip(source, target, strict=True)]
        self._target, self._shapes, self._taken = target, shapes, [0] * len(shapes)
        self.blocks = sum(map(len, target))

    def next_slice(self, most_bytes: float, most_descriptors: int) -> Slice:
        """Returns as many of the first blocks as fit, from any cache groups. It has at least one that has bytes."""
        source, target, size, descriptors = [], [], 0, 0
        for ours, theirs, shape, start in zip(self._source, self._target, self._shapes, self._taken, strict=True):
            count = len(theirs) - start
            if shape.size:
                fitting = min((most_bytes - size) // shape.size, (most_descriptors - descriptors) // shape.descriptors)
                count = min(count, max(int(fitting), not size))
            source.append(ours[start : start + count])
            target.append(theirs[start : start + count])
            size, descriptors = size + count * shape.size, descriptors + count * shape.descriptors
        return Slice(tuple(source), tuple(target), size, descriptors)

    def take(self, taken: Slice) -> None:
        for group, blocks in enumerate(taken.target):
            self._taken[group] += len(blocks)
            self.blocks -= len(blocks)
