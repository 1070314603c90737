"""A prefill rank and the decode engine that it pushes to, with kvpush's connector or with vLLM's own."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import msgspec
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker

from kvpush_connector.engine.prefill_worker import PrefillWorker
from kvpush_connector.handoff.effects import Write
from kvpush_connector.handoff.messages import Blocks, Peer
from kvpush_connector.side_channel import SideChannel
from kvpush_connector.transport.rank_channel import Addresses, CoreEnd, Post, ToRank, WriteResult
from kvpush_connector.vllm_adapter import rank as rank_module
from kvpush_lab_vllm.fabric.link import ModelledNixl
from kvpush_lab_vllm.fabric.shapes import Cache

LOOPBACK = "127.0.0.1"


@contextmanager
def _as_rank(cache: Cache, number: int) -> Iterator[None]:
    """Lets a worker be built in this process, as one of several and with the modelled NIXL."""
    with (
        set_current_vllm_config(cache.config),
        patch.object(base_worker, "NixlWrapper", ModelledNixl),
        patch.object(base_worker, "get_tensor_model_parallel_rank", lambda: number),
        patch.object(base_worker, "get_tensor_model_parallel_world_size", lambda: cache.ranks),
        patch.object(rank_module, "get_pp_group", lambda: SimpleNamespace(rank_in_group=0)),
    ):
        yield


def _make_worker(cache: Cache, number: int, is_stock: bool, stack: ExitStack) -> Any:
    with _as_rank(cache, number):
        if is_stock:
            worker = NixlPushConnectorWorker(cache.config, cache.engine_id, cache.plan)
            worker._push_writer_loop = lambda: None  # `StockPrefill` posts in its place
        else:
            worker = rank_module.Rank(cache.config, cache.plan).toolbox
        worker.register_kv_caches(cache.allocate())
    stack.callback(worker.shutdown)
    return worker


def start_decode(cache: Cache, is_stock: bool, stack: ExitStack) -> Peer:
    """Serves its ranks' metadata on a real side channel."""
    workers = (_make_worker(cache, number, is_stock, stack) for number in range(cache.ranks))
    handshakes = {(0, each.tp_rank): msgspec.msgpack.encode(each.xfer_handshake_metadata) for each in workers}
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    stop = threading.Event()
    threading.Thread(target=SideChannel(LOOPBACK, port).serve, args=(Mock(), handshakes, stop), daemon=True).start()
    stack.callback(stop.set)
    return Peer(cache.engine_id, LOOPBACK, port, cache.ranks)


class Prefill:
    """One of kvpush's ranks, with its writer's thread. It gets its orders over the real channel."""

    def __init__(self, cache: Cache, number: int, decode: Peer, stack: ExitStack) -> None:
        self._decode, self._numbers = decode, count(1)
        with _as_rank(cache, number):
            rank: Any = rank_module.Rank(cache.config, cache.plan)
            rank.engine_id, rank.number = f"{cache.engine_id}-{number}", 0  # so that the orders go to it alone
            self.nixl, self._core = rank.toolbox.agent, CoreEnd(Addresses(rank.engine_id, 1))
            self._time(PrefillWorker(rank)._writer)
            rank.toolbox.register_kv_caches(cache.allocate())
        stack.callback(rank.toolbox.shutdown)

    def _time(self, writer: Any) -> None:
        take_order, advance = writer.take_order, writer.advance

        def timed_take_order(order: ToRank, now: float) -> None:
            self._ordered_at = now
            take_order(order, now)

        def timed_advance(now: float) -> list[WriteResult]:
            if results := advance(now):
                self._ended_at = time.monotonic()
            return results

        writer.take_order, writer.advance = timed_take_order, timed_advance

    def push(self, source: Blocks, target: Blocks) -> tuple[float, float]:
        """Returns the seconds from the writer's taking the order to its result, and those that pairing is told."""
        self._core.send(Post(Write("handoff", next(self._numbers), self._decode, source, target, "request")))
        while not isinstance(result := self._core.receive(), WriteResult):
            pass
        if result.failure:
            raise RuntimeError(f"the push ended with {result.failure}")
        return self._ended_at - self._ordered_at, result.seconds


class StockPrefill:
    """One rank of vLLM's own push connector, which posts a whole prompt at once. It is charged nothing for polling."""

    def __init__(self, cache: Cache, number: int, decode: Peer, stack: ExitStack) -> None:
        self._worker, self._decode = _make_worker(cache, number, True, stack), decode
        self.nixl = self._worker.nixl_wrapper
        agents, _ = self._worker._nixl_handshake(decode.host, decode.port, decode.ranks, decode.engine_id)
        self._worker._remote_agents[decode.engine_id] = agents

    def push(self, source: Blocks, target: Blocks) -> float:
        decode = self._decode
        where = {"decode_engine_id": decode.engine_id, "decode_host": decode.host, "decode_port": decode.port}
        registration = where | {"decode_tp_size": decode.ranks, "request_id": "request", "local_block_ids": target}
        began = time.monotonic()
        self._worker._start_push_kv("request", source, registration)
        return float(self.nixl.skip_to_idle() - began)
