"""What both roles do in the engine core: run a state machine, and carry out its effects.

Two threads meet here, under one lock: vLLM's, through the connector's hooks, and the side channel's. Messages go out
at once from either. Whatever touches vLLM's own state waits for the next step, for which an idle engine is woken.
"""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from kvpush_connector import contract
from kvpush_connector.control import Ask, Command, Release, Reply
from kvpush_connector.engine import internals
from kvpush_connector.engine.stats import PushStats
from kvpush_connector.engine.steps import Orders
from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import Effect, Ended, Send, Unpin
from kvpush_connector.handoff.messages import Blocks, Container, Envelope, Outcome, Peer
from kvpush_connector.handoff.peers import Peers
from kvpush_connector.handoff.prefill import PrefillSide
from kvpush_connector.side_channel import SideChannel

log = logging.getLogger("vllm.kvpush")  # below vLLM's logger, to share its handler

Side = TypeVar("Side", PrefillSide, DecodeSide)


class HandoffScheduler(ABC, Generic[Side]):
    def __init__(self, side: Side, stock: Any, vllm_config: Any) -> None:
        self.side: Side = side
        self.stock, self.ranks = stock, vllm_config.parallel_config.tensor_parallel_size
        self.orders, self.stats = Orders(), PushStats()
        self.cache_manager: Any = None  # vLLM binds it later
        self.prompt_sizes: dict[str, int] = {}  # of every live request, split or not
        self.me = Peer(vllm_config.kv_transfer_config.engine_id, *contract.side_channel(), self.ranks)
        self._container = Container(os.environ.get(contract.POD_UID_VARIABLE, ""), time.time())
        self._peers, self._lock = Peers(self.me), threading.Lock()
        self._unpins: list[Blocks] = []
        self._quarantined, self._step_due = 0, False
        self._choked_since: float | None = None
        self._wake_engine = internals.find_engine_waker()
        self._channel = SideChannel(self.me.host, self.me.port)
        internals.replace_listener(stock, partial(self._channel.serve, self))

    def bind(self, cache_manager: Any) -> None:
        self.cache_manager = cache_manager

    @abstractmethod
    def add_request(self, request: Any, params: dict[str, Any]) -> None: ...

    def tokens_to_receive(self, request: Any, cached_tokens: int) -> int:
        return 0

    def blocks_allocated(self, request: Any, blocks: Any, tokens_to_receive: int) -> None:
        return

    @abstractmethod
    def finish_request(self, request: Any, block_ids: Any) -> dict[str, Any] | None:
        """Returns the transfer parameters for the response."""

    @abstractmethod
    def step_ended(self, output: Any) -> None: ...

    @abstractmethod
    def carry_out(self, effect: Effect) -> None:
        """The effects that only one role has."""

    @abstractmethod
    def release(self, handoff: str, now: float) -> None: ...

    def progress(self, handoff: str) -> contract.Progress:
        return contract.Progress.UNKNOWN

    @contextmanager
    def event(self, wake: bool = False) -> Iterator[float]:
        """Wraps each use of the state machine. Yields the time."""
        with self._lock:
            try:
                yield time.monotonic()
            finally:
                effects, self.side.effects = self.side.effects, []
                for effect in effects:
                    self._carry_out(effect)
            if wake and self._has_chores():
                self._wake_engine()

    def pin(self, block_ids: Any) -> Blocks:
        """Our own reference keeps blocks from being reused, whatever becomes of the request that they belong to."""
        blocks = tuple(map(tuple, block_ids))
        self.cache_manager.block_pool.touch(self._pool_blocks(blocks))
        return blocks

    def take_orders(self) -> Orders:
        with self._lock:
            for blocks in self._unpins:
                self.cache_manager.block_pool.free_blocks(
                    reversed(self._pool_blocks(blocks))
                )  # a prompt's end is evicted first
            orders, self.orders, self._unpins, self._step_due = self.orders, Orders(), [], False
        return orders

    def take_stats(self) -> PushStats | None:
        with self._lock:
            return None if self.stats.is_empty() else self.stats.clone_and_reset()

    def has_work(self) -> bool:
        with self._lock:
            return self._has_chores() or self.side.is_busy(time.monotonic())

    def on_envelope(self, envelope: Envelope) -> None:
        with self.event(wake=True) as now:
            delivery = self._peers.open(envelope)
            self.side.effects += delivery.replies
            if delivery.gone:
                self._peer_gone(delivery.gone, "another process has its address", now)
            if delivery.is_ours:
                self.side.receive(envelope.sender, envelope.message, now)

    def on_command(self, command: Command) -> Reply:
        with self.event(wake=True) as now:
            if isinstance(command, Release):
                self.release(command.handoff, now)
            elif not isinstance(command, Ask):
                for peer in self._peers.ended_with(command.pod_uid, command.finished_at):
                    self._peer_gone(peer, "Kubernetes reports that its container ended", now)
            choked_seconds = None if self._choked_since is None else now - self._choked_since
            handoff = command.handoff if isinstance(command, Ask) else None
            return Reply(choked_seconds, self._quarantined, self.progress(handoff or ""))

    def on_tick(self) -> None:
        with self.event(wake=True) as now:
            self.side.tick(now)
            quarantined = self.side.quarantined_blocks(now)
            if quarantined != self._quarantined:
                self._quarantined = quarantined
                self.stats.record_quarantined(quarantined)
            # Only a step can bring the news that a stalled write has ended.
            self._step_due = bool(quarantined) and isinstance(self.side, PrefillSide)
            if not self._is_choked():
                self._choked_since = None
            elif self._choked_since is None:
                self._choked_since = now
                log.error("kvpush: %d KV blocks are quarantined, which leaves no room to work", quarantined)

    def _is_choked(self) -> bool:
        if not self._quarantined:
            return False
        usable = self.cache_manager.block_pool.num_gpu_blocks - self._quarantined
        largest_prompt = max(list(self.prompt_sizes.values()), default=0)
        return usable <= self._quarantined or largest_prompt >= (usable - 1) * self.stock.block_size

    def _peer_gone(self, peer: Peer, proof: str, now: float) -> None:
        log.info("kvpush: engine %r is gone: %s", peer.engine_id, proof)
        self.side.peer_gone(peer, now)
        self.orders.gone.append(peer.engine_id)
        self.stats.record_gone(peer.engine_id)

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Send):
            self._channel.send(Envelope(self.me, self._container, effect.to, effect.message))
        elif isinstance(effect, Unpin):
            self._unpins.append(effect.blocks)
        elif isinstance(effect, Ended):
            self.stats.record_outcome(effect.outcome)
            if effect.outcome not in (Outcome.WRITTEN, Outcome.CANCELLED, Outcome.ABORTED):
                log.warning("kvpush: handoff %r failed: %s", effect.handoff, effect.outcome)
        self.carry_out(effect)

    def _has_chores(self) -> bool:
        return bool(self._unpins) or self._step_due or not self.orders.is_empty or not self.stats.is_empty()

    def _pool_blocks(self, blocks: Blocks) -> list[Any]:
        return [self.cache_manager.block_pool.blocks[block] for group in blocks for block in group]
