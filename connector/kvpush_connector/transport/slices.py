"""Cuts a write into slices that are small enough to show progress on a slow link, and to share the send queue."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvpush_connector.handoff.messages import Blocks
from kvpush_connector.transport.agent import BlockShape

# A slice keeps within all three, but always holds at least one block.
MAX_BYTES = 8 * 2**20
MAX_TOKENS = 256
MAX_DESCRIPTORS = 512


@dataclass(frozen=True)
class Slice:
    source: Blocks
    target: Blocks
    descriptors: int


def cut_into_slices(source: Blocks, target: Blocks, shapes: Sequence[BlockShape]) -> list[Slice]:
    """In each group, the target's blocks take the source's last ones: decode has the earlier ones cached.

    A write that is small enough stays in one slice, whatever groups it spans.
    """
    if not len(source) == len(target) == len(shapes):
        raise ValueError(f"decode registered {len(target)} cache groups, and prefill has {len(shapes)}")
    pieces = []  # each is a group, some source blocks and their targets
    for group, (ours, theirs, shape) in enumerate(zip(source, target, shapes, strict=True)):
        if shape.holds_state:
            pieces += [(group, ours, theirs)] if theirs else []
        elif len(theirs) > len(ours):
            raise ValueError(f"decode registered {len(theirs)} blocks, and prefill has only {len(ours)}")
        else:
            pairs = zip(ours[len(ours) - len(theirs) :], theirs, strict=True)
            pieces += [(group, (one,), (other,)) for one, other in pairs]

    slices, building = [], _Builder(shapes)
    for group, ours, theirs in pieces:
        if not building.has_room_in(group):
            slices.append(building.finish())
            building = _Builder(shapes)
        building.add(group, ours, theirs)
    return [*slices, building.finish()] if pieces else []


class _Builder:
    def __init__(self, shapes: Sequence[BlockShape]) -> None:
        self._shapes, self._size, self._descriptors = shapes, 0, 0
        self._source: list[list[int]] = [[] for _ in shapes]
        self._target: list[list[int]] = [[] for _ in shapes]

    def has_room_in(self, group: int) -> bool:
        shape = self._shapes[group]
        return not self._descriptors or (
            self._size + shape.size <= MAX_BYTES
            and self._descriptors + shape.descriptors <= MAX_DESCRIPTORS
            and (len(self._target[group]) + 1) * shape.tokens <= MAX_TOKENS
        )

    def add(self, group: int, source: Sequence[int], target: Sequence[int]) -> None:
        self._source[group] += source
        self._target[group] += target
        self._size += self._shapes[group].size * len(target)
        self._descriptors += self._shapes[group].descriptors * len(target)

    def finish(self) -> Slice:
        return Slice(tuple(map(tuple, self._source)), tuple(map(tuple, self._target)), self._descriptors)
