"""vLLM's push worker, kept for its knowledge of KV layouts. Its own protocol and threads are switched off."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import cast
from unittest.mock import patch

from kvpush_connector.handoff.messages import Peer
from kvpush_connector.transport.descriptors import Descriptors
from kvpush_connector.vllm_adapter import kv_layout, protocols
from kvpush_connector.vllm_adapter.checks import importing_vllm
from kvpush_connector.vllm_adapter.protocols import KVCacheConfig, NixlAgent, Tensor, VllmConfig
from kvpush_connector.vllm_adapter.recorder import DescriptorRecorder
from kvpush_connector.vllm_adapter.survey import block_outermost_layouts, is_plain
from kvpush_connector.vllm_adapter.versions import is_at_least

with importing_vllm():
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import RemoteMeta, ReqMeta
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker


class ToolboxWorker(NixlPushConnectorWorker):
    run_in_background: Callable[[], None] | None = None
    on_cache_made: Callable[[Tensor], None] | None = None

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, without_locks: bool) -> None:
        with ExitStack() as stack:
            if without_locks:
                stack.enter_context(patch.object(base_worker, "NixlWrapper", _without_locks(base_worker.NixlWrapper)))
            super().__init__(config, config.kv_transfer_config.engine_id, cache_config)
        self.stock = stock = cast(protocols.StockWorker, self)
        self.newer_stock = cast(protocols.StockWorkerSince036, self)
        self.agent, self._recorder = stock.nixl_wrapper, DescriptorRecorder(stock.nixl_wrapper)
        stock.nixl_wrapper = cast(NixlAgent, self._recorder)
        if stock.kv_cache_layout in block_outermost_layouts(config) and is_plain(stock._layer_specs.values()):
            # vLLM addresses each layer's blocks by their real stride, so it can treat this cache as it does its usual
            # one. The rank then pairs with a peer of either layout, and may be a stage of a pipeline.
            stock.kv_cache_layout, stock._has_packed_cache = kv_layout.BY_LAYER, False

    def register_kv_caches(self, kv_caches: Mapping[str, Tensor]) -> None:
        if self.on_cache_made:
            self.on_cache_made(next(iter(kv_caches.values())))
        super().register_kv_caches(kv_caches)

    def learn_descriptors(self, peer: Peer, their_kernel_blocks: int) -> dict[str, Descriptors]:
        """Returns them for each of an added peer's ranks that this rank writes to, by its agent's name."""
        stock, groups = self.stock, len(self.stock.kv_cache_config.transfer_groups)
        split = stock._physical_blocks_per_logical_kv_block

        def write_block(group: int, source: int, target: int) -> None:
            ours, theirs = ([[block] if each == group else [] for each in range(groups)] for block in (source, target))
            in_kernel_blocks = stock._logical_to_kernel_block_ids(
                ours, self.newer_stock._physical_blocks_per_group if is_at_least("0.36") else split
            )
            remote = RemoteMeta(block_ids=theirs, host="", port=0, engine_id=peer.engine_id, request_id="")
            blocks = {"local_block_ids": ours, "local_physical_block_ids": in_kernel_blocks}
            stock._xfer_blocks_for_req("", ReqMeta(**blocks, tp_size=stock.world_size, remote=remote))

        return self._recorder.learn(write_block, groups, stock.kv_cache_config.num_blocks, their_kernel_blocks // split)

    def _push_writer_loop(self) -> None:
        if self.run_in_background:
            self.run_in_background()

    # vLLM's handshake fetches a peer's metadata, and passes on whatever these two return. They put off the work of
    # adding the peer, so that it is done later by the thread that owns the agent.

    def add_remote_agent(self, nixl_agent_meta: protocols.AgentMetadata, *more: object, **named: object) -> object:
        return nixl_agent_meta, partial(super().add_remote_agent, nixl_agent_meta, *more, **named)

    def _add_notif_only_remote_agent(self, metadata: protocols.AgentMetadata, *more: object, **named: object) -> object:
        return metadata, partial(super()._add_notif_only_remote_agent, metadata, *more, **named)


def _without_locks(make_agent: Callable[[str, object], object]) -> Callable[[str, protocols.AgentConfig], object]:
    """One thread at a time owns the agent, so NIXL's own lock guards nothing. But LIBFABRIC holds that lock while it
    waits, for up to a minute, for a peer's handshake, and no other peer could be added meanwhile."""

    def make(name: str, config: protocols.AgentConfig) -> object:
        config.sync_mode = None
        return make_agent(name, config)

    return make
