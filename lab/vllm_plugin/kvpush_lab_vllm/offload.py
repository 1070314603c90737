"""Stands in for the worker that copies KV between a GPU and vLLM's CPU tier. vLLM's own refuses to run with no GPU.

The tier's bookkeeping, and all of the OffloadingConnector, stay vLLM's. As on a GPU, a copy happens some time after it
is submitted, unless something waits for it. So a block that is reused too early spoils an answer here too.
"""

import ctypes
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from kvpush_lab_vllm.device import DEVICE

COPY_SECONDS = 0.8  # longer than two requests take, so that a third reuses blocks that are still being stored
Page = tuple[tuple[int, int], int, int]  # its key in the tier, and its address and size in the cache


def install() -> None:
    def get_worker(spec: Any, kv_caches: Any) -> OffloadingWorker:
        spec._worker = spec._worker or CopyWorker()
        return spec._worker

    CPUOffloadingSpec.get_worker = get_worker


@dataclass
class Copy:
    pages: list[Page]
    is_store: bool
    due_at: float


class CopyWorker(OffloadingWorker):
    """It knows only chunks of one block, which is vLLM's default."""

    def __init__(self) -> None:
        self._tier: dict[tuple[int, int], bytes] = {}
        self._running: dict[int, Copy] = {}
        self._ended: list[TransferResult] = []

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        self._running[job_id] = Copy(_pages(device_ptrs, dst_spec), True, time.monotonic() + COPY_SECONDS)
        return True

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False) -> bool:
        self._running[job_id] = Copy(_pages(device_ptrs, src_spec), False, time.monotonic() + COPY_SECONDS)
        return True

    def get_finished(self) -> list[TransferResult]:
        self.wait({job for job, copy in self._running.items() if copy.due_at <= time.monotonic()})
        ended, self._ended = self._ended, []
        return ended

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """Since vLLM 0.36, only the GPU's own stream waits for a block that is about to be reused."""
        due_at = max((self._running[job].due_at for job in job_ids & self._running.keys()), default=0)
        DEVICE.wait_for_other_stream(due_at, partial(self.wait, set(job_ids)))

    def wait(self, job_ids: set[int]) -> None:
        for job in sorted(job_ids & self._running.keys()):
            copy = self._running.pop(job)
            for key, address, size in copy.pages:
                if copy.is_store:
                    self._tier[key] = ctypes.string_at(address, size)
                else:
                    ctypes.memmove(address, self._tier[key], size)
            self._ended.append(TransferResult(job, True, sum(size for _, _, size in copy.pages), COPY_SECONDS))


def _pages(pointers: Any, tier_spec: Any) -> list[Page]:
    """The pointers go by cache group, then layer, then block. The tier's chunks go by group, then block."""
    chunks, keys = tier_spec.chunk_ids.tolist(), list[tuple[int, int]]()
    for blocks, layers in zip(pointers.group_block_counts, pointers.group_data_ref_counts, strict=True):
        own, chunks = chunks[:blocks], chunks[blocks:]
        keys += [(layer, chunk) for layer in range(layers) for chunk in own]
    return list(zip(keys, pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True))
