"""What the transport needs of NIXL. `vllm_adapter.rank` provides it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from kvpush_connector.handoff.messages import Blocks, Peer


class TransferState(Enum):
    RUNNING = auto()  # or not known to have stopped
    DONE = auto()
    FAILED = auto()


class Transfer(Protocol):
    """One posted NIXL transfer, with one of the peer's ranks."""

    size: int  # in bytes. This and the next two are known once it is done
    descriptors: int
    post_seconds: float

    def poll(self) -> TransferState:
        """Returns the transfer's state, and releases its handle if it has ended. Do not poll it again after that."""


@dataclass(frozen=True)
class BlockShape:
    """What it takes to write one block of one cache group to a peer. It is nothing if other ranks write that group."""

    size: int
    descriptors: int  # each takes one entry of the send queue
    holds_state: bool = False  # a Mamba state, and not tokens


class Agent(Protocol):
    keeps_connections: bool  # a connection outlives a failed write, and each one takes a peer slot for good
    peer_slots_used: int

    def fetch_metadata(self, peer: Peer, to_write: bool) -> Callable[[], None]:
        """Fetches a peer's NIXL metadata, and returns a function that the agent's owner calls to add the peer.

        It blocks, so call it from another thread than the owner's.
        """

    def await_handshake(self, engine_id: str) -> None:
        """Waits for the peer's handshake, and raises if none comes within a minute.

        It blocks, so call it from another thread than the owner's.
        """

    def first_reads(self, engine_id: str) -> Sequence[Callable[[], Transfer]]:
        """Returns a function for each of the peer's ranks. It posts a read that takes one operation on every rail."""

    def remove_peer(self, engine_id: str) -> None: ...

    def block_shapes(self, peer: Peer) -> Sequence[BlockShape]:
        """Returns one for each cache group. The peer must have been added."""

    def post(self, peer: Peer, source: Blocks, target: Blocks, notify: str) -> tuple[list[Transfer], bool]:
        """Starts a write. A target block beyond its group's sources is not written, but counts as landed.

        Returns the transfers that may be running, and whether all of them were posted. It raises only if none is
        running.
        """
