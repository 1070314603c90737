"""Learns from vLLM's own descriptor code which bytes of a block go where. It does not import vLLM.

vLLM knows how each cache layout maps onto a peer's, whatever their tensor sizes. It is asked once for each peer: it
"writes" three blocks of each cache group, to a recorder that stands in for NIXL. Every later write follows from those,
so vLLM's code is not in its path, and ranges that vLLM keeps apart can be joined.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpush_connector.compatibility import UnknownVllm
from kvpush_connector.transport.descriptors import ByteRange, Descriptors, Memory
from kvpush_connector.vllm_adapter.protocols import NixlAgent

Indexes = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class DescriptorList:
    agent: str
    memory_kind: str
    rows: NDArray[np.int64]  # each has an address, a size, a device, a stride and a count

    def locate(self, indexes: Indexes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the address and the size of each of these descriptors."""
        addresses, sizes, _, strides, counts = self.rows.T
        ends = np.cumsum(counts)
        row = np.searchsorted(ends, indexes, side="right")
        return addresses[row] + (indexes - (ends - counts)[row]) * strides[row], sizes[row]

    def memory(self, blocks: int) -> Memory:
        return Memory(self.memory_kind, int(self.rows[0, 2]), blocks)


@dataclass(frozen=True)
class RecordedWrite:
    source: DescriptorList
    source_indexes: Indexes
    target: DescriptorList
    target_indexes: Indexes

    def pieces(self) -> NDArray[np.int64]:
        """Returns three rows: the source address of each piece, its target address, and its size."""
        (sources, sizes), (targets, room) = (
            self.source.locate(self.source_indexes),
            self.target.locate(self.target_indexes),
        )
        if not np.array_equal(sizes, room):
            raise ValueError("the two engines' blocks are cut into pieces of different sizes")
        return np.stack((sources, targets, sizes))


class DescriptorRecorder:
    """What vLLM's worker takes for its NIXL agent. It keeps descriptors and writes, and passes on every other call."""

    def __init__(self, agent: NixlAgent) -> None:
        self._agent, self._writes = agent, list[RecordedWrite]()
        self._names: dict[bytes, str] = {}  # of the peers' agents, by their metadata

    def add_remote_agent(self, metadata: bytes) -> str:
        """vLLM adds a peer for each direction in which KV goes, and NIXL needs it only once."""
        if metadata not in self._names:
            self._names[metadata] = self._agent.add_remote_agent(metadata)
        return self._names[metadata]

    def remove_remote_agent(self, agent: str) -> None:
        self._names = {metadata: name for metadata, name in self._names.items() if name != agent}
        self._agent.remove_remote_agent(agent)

    def __getattr__(self, name: str) -> object:
        return getattr(self._agent, name)

    def prep_xfer_dlist(self, agent_name: str, xfer_list: object, mem_type: str) -> DescriptorList:
        return DescriptorList(agent_name, mem_type, np.array(xfer_list, np.int64).reshape(-1, 5))

    def release_dlist_handle(self, handle: DescriptorList) -> None:
        pass

    def make_prepped_xfer(
        self, _: str, ours: DescriptorList, sources: Indexes, theirs: DescriptorList, targets: Indexes, notif_msg: bytes
    ) -> None:
        self._writes.append(RecordedWrite(ours, sources, theirs, targets))

    def transfer(self, handle: None) -> None:
        pass

    def learn(
        self, write_block: Callable[[int, int, int], None], groups: int, our_blocks: int, their_blocks: int
    ) -> dict[str, Descriptors]:
        """Returns the descriptors for each of the peer's ranks that this rank writes to, by its agent's name.

        `write_block` has vLLM write one block. It takes the cache group, the source and the target.
        """
        last = our_blocks - 1, their_blocks - 1
        ranges: defaultdict[str, list[list[ByteRange]]] = defaultdict(lambda: [[] for _ in range(groups)])
        memories: dict[str, tuple[Memory, Memory]] = {}
        for group in range(groups):
            samples = []
            for source, target in ((1, 1), (2, 2), last):  # block 0 is vLLM's placeholder for no block
                self._writes = []
                write_block(group, source, target)
                samples.append([write for write in self._writes if len(write.source_indexes)])
            for writes in zip(*samples, strict=True):
                ours, theirs = writes[0].source, writes[0].target
                memories[theirs.agent] = ours.memory(our_blocks), theirs.memory(their_blocks)
                ranges[theirs.agent][group] += _ranges_through(writes, last)
        return {agent: Descriptors(groups, *memories[agent]) for agent, groups in ranges.items()}


def _ranges_through(writes: Sequence[RecordedWrite], last: tuple[int, int]) -> Iterable[ByteRange]:
    """Draws a line through blocks 1 and 2, and checks it on the last block of each cache."""
    first, second, final = (write.pieces() for write in writes)
    strides = second - first
    if strides[2].any() or not np.array_equal(final, first + strides * (np.array([[last[0]], [last[1]], [1]]) - 1)):
        raise UnknownVllm("this vLLM's KV blocks are not evenly spaced")
    return map(ByteRange._make, np.vstack((first - strides, strides[:2])).T.tolist())
