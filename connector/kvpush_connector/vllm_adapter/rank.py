"""One rank's NIXL agent and KV cache, as the transport sees them."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from kvpush_connector.compatibility import UnknownVllm
from kvpush_connector.contract import MULTI_CONNECTOR, RankIndex
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Blocks, Peer
from kvpush_connector.transport.agent import BlockShape, Transfer
from kvpush_connector.transport.descriptors import Descriptors
from kvpush_connector.vllm_adapter import layout
from kvpush_connector.vllm_adapter.checks import importing_vllm
from kvpush_connector.vllm_adapter.protocols import (
    AgentMetadata,
    GpuEvent,
    KVCacheConfig,
    Tensor,
    TransferResults,
    VllmConfig,
)
from kvpush_connector.vllm_adapter.stats import RankStats
from kvpush_connector.vllm_adapter.toolbox import ToolboxWorker
from kvpush_connector.vllm_adapter.transfers import NixlTransfer
from kvpush_connector.vllm_adapter.versions import is_at_least

with importing_vllm():
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
    from vllm.distributed.parallel_state import get_pp_group
    from vllm.platforms import current_platform
    from vllm.v1.kv_cache_interface import MambaSpec

log = logging.getLogger("vllm.kvpush")

FIRST_READ_BYTES = 2**17  # the least that NIXL spreads over all of a GPU's rails


@dataclass(frozen=True)
class Target:
    """One of a peer's ranks that this rank writes to."""

    agent_name: str
    descriptors: Descriptors
    prepared: tuple[object, object]  # NIXL's handles of the source's list and the target's


class Rank:
    """One GPU's worker. It implements the transport's `Agent`, and is all that our workers use of vLLM."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig) -> None:
        transfer = config.kv_transfer_config
        self.engine_id, self.settings = transfer.engine_id, transfer.kv_connector_extra_config
        self.agent_lock = threading.Lock()  # whoever holds it owns the agent
        self.keeps_connections = self.settings.get("backends") == ["LIBFABRIC"]
        self.peer_slots_used = 0
        self.drafter_outlasts_step = layout.drafter_outlasts_step(config)
        self.toolbox = ToolboxWorker(config, cache_config, without_locks=self.keeps_connections)
        self._stock, self._agent = self.toolbox.stock, self.toolbox.agent
        if self._stock.use_host_buffer:
            raise ValueError("KVPushConnector writes from the cache itself, and not by way of kv_buffer_device=cpu")
        if self.keeps_connections:
            self.toolbox.on_cache_made = self._make_read_buffer
        self.ranks, self.stages = self._stock.world_size, config.parallel_config.pipeline_parallel_size
        self.number = RankIndex(get_pp_group().rank_in_group * self.ranks + self._stock.tp_rank)
        self.stats = self._stock.xfer_stats = RankStats()
        self._targets: dict[str, list[Target]] = {}  # by engine id
        self._shapes: dict[str, list[BlockShape]] = {}

    def run_in_background(self, run: Callable[[threading.Event], None]) -> None:
        """Has vLLM run this in a thread once the cache is registered. vLLM sets the event at shutdown."""

        def on_this_gpu() -> None:
            self.use_gpu()
            run(self._stock._push_writer_stop)

        self.toolbox.run_in_background = on_this_gpu

    def use_gpu(self) -> None:
        """Each new thread must call it before it uses the agent."""
        current_platform.set_device(self._stock.device_id)

    @property
    def gpu_may_still_use_free_blocks(self) -> bool:
        """Whether work that was launched earlier may still touch the blocks that this step gives to a request.

        A drafter's writes may. So may the offload tier's reads: since vLLM 0.36 only the GPU's own stream waits for
        those, which holds back no write from a peer.
        """
        return self.drafter_outlasts_step or type(get_kv_transfer_group()).__name__ == MULTI_CONNECTOR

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
        ranks = cast(dict[tuple[int, int], tuple[AgentMetadata, Callable[[], str]]], fetched)

        def add_peer() -> None:
            if to_write and peer.engine_id in self._targets:
                return  # it has stayed for the other direction
            # vLLM would skip a peer that it knows from the other direction.
            agents = self._stock._remote_agents
            known = agents.pop(peer.engine_id, {})
            try:
                agents[peer.engine_id] = known | {rank: add() for rank, (_, add) in ranks.items()}
            finally:
                if known:
                    agents.setdefault(peer.engine_id, known)
            self.peer_slots_used += len(ranks.keys() - known.keys())
            self.stats.record_peer_slots(self.peer_slots_used)
            if to_write:
                self._prepare_writes(peer, min(metadata.num_blocks for metadata, _ in ranks.values()))

        return add_peer

    def await_handshake(self, engine_id: str) -> None:
        for name in list(self._stock._remote_agents[engine_id].values()):
            self._agent.make_connection(name)

    def first_reads(self, engine_id: str) -> Sequence[Callable[[], Transfer]]:
        return [partial(self._read_from, target) for target in self._targets.get(engine_id, ())]

    def _read_from(self, target: Target) -> Transfer:
        agent, ours, theirs = self._agent, target.descriptors.source, target.descriptors.target
        first = next(each for group in target.descriptors.groups for each in group)
        size = min(FIRST_READ_BYTES, first.target_stride * (theirs.blocks - 1))  # so that it stays within their cache
        into = agent.get_xfer_descs([(self._read_buffer.data_ptr(), size, ours.device)], ours.kind)
        out_of = agent.get_xfer_descs([(first.target, size, theirs.device)], theirs.kind)
        return NixlTransfer(agent, agent.initialize_xfer("READ", into, out_of, target.agent_name), is_libfabric=True)

    def remove_peer(self, engine_id: str) -> None:
        self._shapes.pop(engine_id, None)
        for target in self._targets.pop(engine_id, ()):
            for handle in target.prepared:
                self._agent.release_dlist_handle(handle)
        self._stock._cleanup_remote_engine(engine_id)

    def _make_read_buffer(self, cache: Tensor) -> None:
        """NIXL chooses a transfer's rails by the GPU that its memory is on."""
        self._read_buffer = cache.new_empty(FIRST_READ_BYTES)
        self._agent.register_memory([self._read_buffer])

    # Prefill.

    def _prepare_writes(self, peer: Peer, their_kernel_blocks: int) -> None:
        """If this fails, the peer stays added and its writes fail. Adding it again would only take more peer slots."""
        try:
            learned = self.toolbox.learn_descriptors(peer, their_kernel_blocks)
            shapes = self._shapes_of(peer, list(learned.values()))
            self._targets[peer.engine_id] = [self._prepare_target(*each) for each in learned.items()]
        except Exception:
            log.exception("kvpush: this engine's KV blocks cannot be mapped onto those of %r", peer.engine_id)
        else:
            self._shapes[peer.engine_id] = shapes

    def _prepare_target(self, agent_name: str, descriptors: Descriptors) -> Target:
        ours, theirs = descriptors.rows()
        prepared = (
            self._agent.prep_xfer_dlist("NIXL_INIT_AGENT", ours, descriptors.source.kind),
            self._agent.prep_xfer_dlist(agent_name, theirs, descriptors.target.kind),
        )
        return Target(agent_name, descriptors, prepared)

    def _shapes_of(self, peer: Peer, targets: Sequence[Descriptors]) -> list[BlockShape]:
        shapes = []
        for number, group in enumerate(self._stock.kv_cache_config.transfer_groups):
            ranges = [each for target in targets for each in target.groups[number]]
            # Decode would count the group as landed. Only where several ranks share a target may another write it.
            if group.layer_names and not ranges and not (is_at_least("0.36") and self.ranks > peer.ranks):
                raise UnknownVllm(f"this vLLM writes nothing for cache group {number}")
            # A stage that has no layer of the group cannot tell, and so accepts a state's blocks too.
            holds_state = all(isinstance(self._stock._layer_specs[name], MambaSpec) for name in group.layer_names)
            shapes.append(BlockShape(sum(each.size for each in ranges), len(ranges), holds_state))
        return shapes

    def block_shapes(self, peer: Peer) -> Sequence[BlockShape]:
        if peer.engine_id not in self._shapes:
            raise ValueError("its KV blocks could not be mapped onto ours")
        return self._shapes[peer.engine_id]

    def post(self, peer: Peer, source: Blocks, target: Blocks, notify: str) -> tuple[list[Transfer], bool]:
        notification, transfers = f"{notify}:{count_blocks(target)}:{self.ranks}".encode(), list[NixlTransfer]()
        try:
            for to in self._targets[peer.engine_id]:
                (ours, theirs), (sources, targets) = to.prepared, to.descriptors.indexes(source, target)
                if len(sources):
                    handle = self._agent.make_prepped_xfer("WRITE", ours, sources, theirs, targets, notification)
                    transfers.append(NixlTransfer(self._agent, handle, self.keeps_connections))
                else:  # other ranks hold these groups, but decode counts every block from each of its writers
                    self._agent.send_notif(to.agent_name, notification)
        except Exception:
            log.exception("kvpush: cannot write to %r", peer.engine_id)
            return [*transfers], False
        return [*transfers], all(transfer.was_posted for transfer in transfers)

    # Decode.

    def count_writers(self, prefill: Peer) -> int:
        """How many of a connected peer's ranks write to this one. Since 0.36, replicated KV comes from only one."""
        if is_at_least("0.36"):
            return sum(self.toolbox.newer_stock._push_senders[prefill.engine_id].values())
        return prefill.stages * max(1, prefill.ranks // self.ranks)

    def read_notifications(self) -> list[tuple[str, int]]:
        """Returns the request id and the block count of each slice that has landed."""
        landed = []
        for notifications in self._agent.get_new_notifs().values():
            for notification in notifications:
                request_id, *numbers = notification.decode(errors="replace").rsplit(":", 2)
                if len(numbers) == 2 and numbers[0].isdecimal():
                    landed.append((request_id, int(numbers[0])))
        return landed

    def report_receives(self, landed: set[str], failed: set[str]) -> TransferResults:
        """Landed blocks need no conversion, since a push is between blocks of one size and order."""
        return KVConnectorTransferResults(finished_recving=landed | failed, failed_recving=failed)
