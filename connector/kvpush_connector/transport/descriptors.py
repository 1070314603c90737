"""Where a block's bytes lie on both ranks, and the NIXL descriptors that move them.

A descriptor is one piece: a run of bytes that is contiguous on both sides. EFA takes as long over a piece of 4 KiB as
over one of 240 KiB, so ranges that follow each other are joined. In a cache that keeps a block's layers together, a
whole block is then one piece, wherever the allocator has put it.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpush_connector.handoff.messages import Blocks


class ByteRange(NamedTuple):
    """One piece of every block. The addresses are those in block 0, and each later block's are one stride on."""

    source: int
    target: int
    size: int
    source_stride: int
    target_stride: int

    @property
    def strides(self) -> tuple[int, int]:
        return self.source_stride, self.target_stride

    def follows(self, other: "ByteRange") -> bool:
        """Whether it starts where the other ends, on both sides and in every block."""
        return self.source - other.source == self.target - other.target == other.size and self.strides == other.strides


class Memory(NamedTuple):
    """One rank's cache, as NIXL names it."""

    kind: str
    device: int
    blocks: int


def join_adjacent(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    joined: list[ByteRange] = []
    for each in sorted(set(ranges)):
        if joined and each.follows(last := joined[-1]):
            joined[-1] = ByteRange(last.source, last.target, last.size + each.size, *last.strides)
        else:
            joined.append(each)
    return joined


class Descriptors:
    """The two descriptor lists between this rank and one of a peer's. NIXL prepares them once, and takes indexes."""

    def __init__(self, groups: Sequence[Iterable[ByteRange]], source: Memory, target: Memory) -> None:
        self.groups, self.source, self.target = [join_adjacent(ranges) for ranges in groups], source, target
        # A list has one row for each range, and a row stands for that range in every block.
        edges = pairwise(accumulate(map(len, self.groups), initial=0))
        rows = [np.arange(start, stop, dtype=np.int32)[:, None] for start, stop in edges]
        self._starts = [(numbers * source.blocks, numbers * target.blocks) for numbers in rows]

    def rows(self) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Returns the source's list and the target's, in NIXL's strided form."""
        ranges, ours, theirs = [each for group in self.groups for each in group], self.source, self.target
        return (
            np.array([(r.source, r.size, ours.device, r.source_stride, ours.blocks) for r in ranges], np.uint64),
            np.array([(r.target, r.size, theirs.device, r.target_stride, theirs.blocks) for r in ranges], np.uint64),
        )

    def indexes(self, source: Blocks, target: Blocks) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns the indexes in each list that move these blocks. Targets beyond the sources are left out."""
        ours, theirs = [], []
        for (our_starts, their_starts), sources, targets in zip(self._starts, source, target, strict=True):
            ours.append(our_starts + np.array(sources, np.int32))
            theirs.append(their_starts + np.array(targets[: len(sources)], np.int32))
        return np.concatenate(ours, axis=None), np.concatenate(theirs, axis=None)
