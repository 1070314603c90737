"""One rank's NIXL agent and KV cache, as the transport sees them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast
from unittest.mock import patch

from kvpush_connector.contract import RankIndex
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Blocks, Peer
from kvpush_connector.transport.agent import BlockShape, Transfer
from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.checks import importing_vllm, require
from kvpush_connector.vllm_adapter.protocols import GpuEvent, KVCacheConfig, StockWorker, TransferResults, VllmConfig
from kvpush_connector.vllm_adapter.stats import RankStats
from kvpush_connector.vllm_adapter.transfers import NixlTransfer

with importing_vllm():
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata, RemoteMeta, ReqMeta
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker
    from vllm.distributed.parallel_state import get_pp_group
    from vllm.platforms import current_platform
    from vllm.v1.kv_cache_interface import MambaSpec

DESCRIPTORS_IN_A_STATE = 4  # three parts of the convolution's state, and the recurrent state


class ToolboxWorker(NixlPushConnectorWorker):
    """vLLM's push worker, kept for its knowledge of KV layouts. Its own protocol and threads are switched off."""

    run_in_background: Callable[[], None] | None = None
    handles: list[object]  # of the post that is under way
    failed_handles: list[object]  # those of them that NIXL raised an error for

    def _push_writer_loop(self) -> None:
        if self.run_in_background:
            self.run_in_background()

    def _get_new_notifs(self) -> set[str]:
        return set()

    # vLLM's handshake fetches a peer's metadata, and passes on whatever these two return. They put off the work of
    # adding the peer, so that it is done later in the thread that owns the agent.

    def add_remote_agent(self, nixl_agent_meta: object, remote_tp_rank: int, *more: object, **named: object) -> object:
        return partial(super().add_remote_agent, nixl_agent_meta, remote_tp_rank, *more, **named)

    def _add_notif_only_remote_agent(self, metadata: object, *more: object, **named: object) -> object:
        return partial(super()._add_notif_only_remote_agent, metadata, *more, **named)

    # Every handle comes to us, even that of a post that failed. vLLM neither polls nor releases one.

    def _xfer_blocks(self, read_spec: object, *more: object, **named: object) -> None:
        if (handle := super()._xfer_blocks(read_spec, *more, **named)) is not None:
            self.handles.append(handle)

    def _try_release_xfer_handle(self, req_id: str, handle: object) -> bool:
        self.failed_handles.append(handle)
        return False


class Rank:
    """One GPU's worker. It implements the transport's `Agent`, and is all that our workers use of vLLM."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig) -> None:
        transfer = config.kv_transfer_config
        self.engine_id, self.settings = transfer.engine_id, transfer.kv_connector_extra_config
        self.agent_lock = threading.Lock()  # whoever holds it owns the agent. Only on a stand-in do two threads ask
        self.keeps_connections = self.settings.get("backends") == ["LIBFABRIC"]
        self.peer_slots_used = 0
        require(NixlPushConnectorWorker, protocols.StockWorkerMethods)
        with ExitStack() as stack:
            if self.keeps_connections:
                stack.enter_context(patch.object(base_worker, "NixlWrapper", _without_locks(base_worker.NixlWrapper)))
            self.toolbox = ToolboxWorker(config, self.engine_id, cache_config)
        self._stock = cast(StockWorker, self.toolbox)
        require(self._stock, StockWorker)
        require(self._stock.nixl_wrapper, protocols.NixlAgent)
        if self._stock.use_host_buffer:
            raise ValueError("KVPushConnector writes from the cache itself, and not by way of kv_buffer_device=cpu")
        self.ranks, self.stages = self._stock.world_size, config.parallel_config.pipeline_parallel_size
        self.number = RankIndex(get_pp_group().rank_in_group * self.ranks + self._stock.tp_rank)
        self.stats = self._stock.xfer_stats = RankStats()

    def run_in_background(self, run: Callable[[threading.Event], None]) -> None:
        """Has vLLM run this in a thread once the cache is registered. vLLM sets the event at shutdown."""

        def on_this_gpu() -> None:
            current_platform.set_device(self._stock.device_id)
            run(self._stock._push_writer_stop)

        self.toolbox.run_in_background = on_this_gpu

    def mark_gpu_work(self) -> GpuEvent:
        """Returns a GPU event that completes once all the work that this thread has launched so far has ended."""
        event: GpuEvent = current_platform.Event()
        event.record()
        return event

    # Peers.

    def fetch_metadata(self, peer: Peer, to_write: bool) -> Callable[[], None]:
        where = peer.host, peer.port, peer.ranks, peer.engine_id
        try:
            fetched, _ = self._stock._nixl_handshake(*where, remote_pp_size=peer.stages, notif_agents_only=not to_write)
        except Exception:
            self.stats.record_failed_handshake()
            raise
        adders = cast(dict[tuple[int, int], Callable[[], str]], fetched)

        def add_peer() -> None:
            if peer.engine_id in self._stock._remote_agents:
                raise ValueError("KV goes only one way between two endpoints, and these are connected the other way")
            self._stock._remote_agents[peer.engine_id] = {rank: add() for rank, add in adders.items()}
            self.peer_slots_used += len(adders)
            self.stats.record_peer_slots(self.peer_slots_used)

        return add_peer

    def await_handshake(self, engine_id: str) -> None:
        for name in list(self._stock._remote_agents[engine_id].values()):
            self._stock.nixl_wrapper.make_connection(name)

    def remove_peer(self, engine_id: str) -> None:
        self._stock._cleanup_remote_engine(engine_id)

    # Prefill.

    def block_shapes(self, peer: Peer) -> Sequence[BlockShape]:
        kernel_blocks, shapes = self._stock._physical_blocks_per_logical_kv_block, []
        for group in self._stock.kv_cache_config.transfer_groups:
            layers = [self._stock._layer_specs[name] for name in group.layer_names]
            holds_state = any(isinstance(layer, MambaSpec) for layer in layers)
            parts = (DESCRIPTORS_IN_A_STATE if holds_state else kernel_blocks) * max(1, peer.ranks // self.ranks)
            size = sum(layer.page_size_bytes for layer in layers)
            shapes.append(BlockShape(self._stock.block_size * kernel_blocks, size, len(layers) * parts, holds_state))
        return shapes

    def post(self, peer: Peer, source: Blocks, target: Blocks, notify: str) -> tuple[list[Transfer], bool]:
        stock, ours, key = self._stock, [list(group) for group in source], notify
        notification = f"{notify}:{count_blocks(target)}"
        theirs = RemoteMeta([list(group) for group in target], "", 0, peer.engine_id, notification)
        in_kernel_blocks = stock._logical_to_kernel_block_ids(ours, stock._physical_blocks_per_logical_kv_block)
        handles = self.toolbox.handles = list[object]()
        failed = self.toolbox.failed_handles = list[object]()
        try:
            stock._xfer_blocks_for_req(key, ReqMeta(ours, in_kernel_blocks, self.ranks, remote=theirs))
            is_whole = bool(handles) and key not in stock._send_failures
        except Exception:
            if not handles:
                raise
            is_whole = False
        finally:
            stock._send_failures.discard(key)
        unknowable = failed if self.keeps_connections else []
        return [NixlTransfer(stock.nixl_wrapper, handle, handle in unknowable) for handle in handles], is_whole

    # Decode.

    def begin_receive(self, request_id: str, blocks: Blocks, prefill: Peer) -> None:
        source = {"remote_engine_id": prefill.engine_id, "remote_host": prefill.host, "remote_port": prefill.port}
        more = {"tp_size": prefill.ranks, "remote_request_id": request_id, "remote_block_ids": ()}
        metadata = NixlConnectorMetadata()
        metadata.add_new_req_to_recv(request_id, [list(group) for group in blocks], source | more)
        self._stock.start_load_kv(metadata)

    def read_notifications(self) -> list[tuple[str, int]]:
        """Returns the request id and the block count of each slice that has landed."""
        landed = []
        for notifications in self._stock.nixl_wrapper.get_new_notifs().values():
            for notification in notifications:
                request_id, *numbers = notification.decode(errors="replace").rsplit(":", 2)  # vLLM adds a rank count
                if len(numbers) == 2 and numbers[0].isdecimal():
                    landed.append((request_id, int(numbers[0])))
        return landed

    def report_receives(self, landed: set[str], failed: set[str]) -> TransferResults:
        """Lets vLLM convert the landed blocks as the layout needs, and returns its report of landed and failed
        requests.
        """
        for request_id in landed:
            self._stock._recving_transfers.setdefault(request_id, [])
        for request_id in failed:
            self._stock._recving_metadata.pop(request_id, None)
        results = self._stock.get_transfer_results()
        results.finished_recving |= failed
        results.failed_recving |= failed
        return results


def _without_locks(make_agent: Callable[[str, object], object]) -> Callable[[str, object], object]:
    """One thread at a time owns the agent, so NIXL's own lock guards nothing. But LIBFABRIC holds that lock while it
    waits, for up to a minute, for a peer's handshake, and no other peer could be added meanwhile."""

    def make(name: str, config: protocols.AgentConfig) -> object:
        require(config, protocols.AgentConfig)
        config.sync_mode = None
        return make_agent(name, config)

    return cast(Callable[[str, object], object], make)
