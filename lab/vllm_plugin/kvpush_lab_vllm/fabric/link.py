"""A model of NIXL over one GPU's link. A transfer ends when the link would have carried its pieces, in order."""

import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

BYTES_PER_SECOND = 46e9
LATENCY_SECONDS = 20e-6
# Mooncake measures 365, 191 and 97 GB/s between two P5en nodes, in pieces of 1 MB, 128 KB and 64 KB. For one GPU that
# is 23.0, 5.49 and 5.41 µs a piece: the link's rate, or else a least time for each piece.
FITTED_PIECE_SECONDS = 5.45e-6


@dataclass(frozen=True)
class Link:
    bytes_per_second: float = BYTES_PER_SECOND
    piece_seconds: float = 0.0

    def seconds_for(self, pieces: NDArray[Any]) -> float:
        return float(np.maximum(pieces / self.bytes_per_second, self.piece_seconds).sum())


PERFECT, HALF_SPEED, FITTED = Link(), Link(BYTES_PER_SECOND / 2), Link(piece_seconds=FITTED_PIECE_SECONDS)


class PreparedList:
    def __init__(self, rows: NDArray[Any]) -> None:
        _, self.sizes, _, strides, counts = np.asarray(rows, np.int64).T
        self.ends, self.is_dense = np.cumsum(counts), self.sizes == strides


@dataclass
class Transfer:
    pieces: NDArray[Any]  # their sizes
    ends_at: float = 0.0


class ModelledNixl:
    """Its own Python runs in the writer's thread, and so stands for NIXL's cost of a post."""

    def __init__(self, name: str, config: object) -> None:
        self._name, self._free_at = name, 0.0
        self.link, self.bytes_sent, self.pieces_sent = PERFECT, 0, 0

    def __getattr__(self, name: str) -> Any:
        """Registering memory, connecting and releasing handles take no time."""
        return lambda *args, **kwargs: None

    def get_agent_metadata(self) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        return metadata.decode()

    def prep_xfer_dlist(self, agent_name: str, xfer_list: NDArray[Any], mem_type: str) -> PreparedList:
        return PreparedList(xfer_list)

    def initialize_xfer(self, *args: object) -> Transfer:
        return Transfer(np.zeros(0))  # a first read

    def make_prepped_xfer(
        self,
        _: str,
        ours: PreparedList,
        sources: NDArray[Any],
        theirs: PreparedList,
        targets: NDArray[Any],
        notif_msg: bytes,
    ) -> Transfer:
        """As NIXL does, it merges descriptors whose blocks are neighbours on both sides, with no gap between them."""
        rows = ours.ends.searchsorted(sources, side="right")
        follows = (sources[1:] - sources[:-1] == 1) & (targets[1:] - targets[:-1] == 1)
        if not follows.any():
            return Transfer(ours.sizes[rows])
        is_dense = ours.is_dense[rows] & theirs.is_dense[theirs.ends.searchsorted(targets, side="right")]
        starts = np.flatnonzero(np.r_[True, ~(follows & is_dense[1:] & (rows[1:] == rows[:-1]))])
        return Transfer(np.add.reduceat(ours.sizes[rows], starts))

    def transfer(self, handle: Transfer) -> str:
        seconds = self.link.seconds_for(handle.pieces)
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        handle.ends_at = self._free_at + LATENCY_SECONDS
        self.bytes_sent, self.pieces_sent = (
            self.bytes_sent + int(handle.pieces.sum()),
            self.pieces_sent + len(handle.pieces),
        )
        return "PROC"

    def check_xfer_state(self, handle: Transfer) -> str:
        return "DONE" if time.monotonic() >= handle.ends_at else "PROC"

    def get_xfer_telemetry(self, handle: Transfer) -> object:
        return SimpleNamespace(totalBytes=int(handle.pieces.sum()), descCount=len(handle.pieces), postDuration=0)

    def skip_to_idle(self) -> float:
        """Returns when all that has been posted would have ended, and spares the wait."""
        ends_at, self._free_at = self._free_at + LATENCY_SECONDS, 0.0
        return ends_at
