"""Every private part of vLLM that the connector uses. Each is checked at start-up, since each release moves some."""

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.handoff.effects import Write, count_blocks
from kvpush_connector.handoff.messages import Peer

check_vllm_version()
try:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector, NixlPushConnector
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata, RemoteMeta, ReqMeta
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import NixlKVConnectorStats, NixlPromMetrics
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.engine import EngineCoreRequestType
except ImportError as error:
    raise UnknownVllm(f"this vLLM is not as expected: {error.msg}") from error

__all__ = ["NixlBaseConnector", "NixlConnectorMetadata", "NixlKVConnectorStats", "NixlPromMetrics", "NixlPushConnector"]

Handshakes = Mapping[tuple[int, int], bytes]

# Attributes, and methods with the parameters that they must start with.
WORKER_SEAMS = {
    "_cleanup_remote_engine": "engine_id",
    "_engine_last_active": None,
    "_engines_with_inflight_transfers": "",
    "_ensure_handshake": "engine_id host port tp_size dcp_size pp_size notif_agents_only",
    "_handshake_futures": None,
    "_logical_to_kernel_block_ids": "block_ids ratio",
    "_physical_blocks_per_logical_kv_block": None,
    "_push_writer_stop": None,
    "_push_writer_wake": None,
    "_recving_metadata": None,
    "_recving_transfers": None,
    "_remote_agents": None,
    "_send_failures": None,
    "_xfer_blocks_for_req": "req_id meta",
}
SCHEDULER_SEAMS = {"_nixl_handshake_listener": "encoded_data ready_event stop_event host port"}


def _check(subject: object, seams: Mapping[str, str | None]) -> None:
    for name, parameters in seams.items():
        if not hasattr(subject, name):
            raise UnknownVllm(f"this vLLM's connector lacks {name}")
        if parameters and not " ".join(inspect.signature(getattr(subject, name)).parameters).startswith(parameters):
            raise UnknownVllm(f"this vLLM's connector has another {name}")


_check(
    NixlPushConnectorWorker, dict.fromkeys(["_get_new_notifs", "_nixl_handshake", "_push_writer_loop", "_xfer_blocks"])
)


def replace_listener(stock_scheduler: Any, serve: Callable[[Handshakes, threading.Event], None]) -> None:
    """vLLM starts `serve` in a thread once every rank's handshake is known, and stops it at shutdown."""
    _check(stock_scheduler, SCHEDULER_SEAMS)

    def listen(handshakes: Handshakes, ready: threading.Event, stop: threading.Event, host: str, port: int) -> None:
        ready.set()
        serve(handshakes, stop)

    stock_scheduler._nixl_handshake_listener = listen


def find_engine_waker() -> Callable[[], None]:
    """An idle engine sleeps on its input queue, and gives a connector no way to wake it. Call while it is built."""
    frame = inspect.currentframe()
    while frame and not hasattr(frame.f_locals.get("self"), "input_queue"):
        frame = frame.f_back
    if frame is None:
        raise UnknownVllm("the engine's core does not run in a process of its own, as under `vllm serve`")
    inputs = frame.f_locals["self"].input_queue
    return lambda: inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))


def has_plain_layout(cache_manager: Any, vllm_config: Any) -> bool:
    """Full attention alone, where a block that is full never changes or moves. No other layout is proven in chunks."""
    model, managers = vllm_config.model_config, cache_manager.coordinator.single_type_managers
    if model.get_sliding_window() or model.attention_chunk_size or model.use_mla or vllm_config.speculative_config:
        return False
    layout = [(type(manager), manager.block_size) for manager in managers]
    return layout == [(FullAttentionManager, vllm_config.cache_config.block_size)]


def read_notification(notification: bytes) -> tuple[str, int]:
    """The request and the block count that `post_write` gave. vLLM appends the writer's rank count."""
    request_id, *numbers = notification.decode(errors="replace").rsplit(":", 2)
    return (request_id, int(numbers[0])) if len(numbers) == 2 and numbers[0].isdecimal() else ("", 0)


class NixlWorker(NixlPushConnectorWorker):
    """vLLM's push worker as a toolbox. It keeps the KV layouts and the handshake; its own protocol is switched off."""

    def __init__(self, stats: Any, *args: Any) -> None:
        super().__init__(*args)
        _check(self, WORKER_SEAMS)
        self.xfer_stats = stats
        self.wake, self.stopping = self._push_writer_wake, self._push_writer_stop
        self._posted: list[Any] = []
        self._peers_met = self._peers_reported = 0

    def run_in_background(self) -> None:
        """Override it to get a thread, which runs until `stopping` is set."""

    def peers_in_use(self) -> set[str]:
        raise NotImplementedError

    def connect(self, peer: Peer, to_write: bool) -> Future[Any] | None:
        """None once connected."""
        return self._ensure_handshake(peer.engine_id, peer.host, peer.port, peer.ranks, notif_agents_only=not to_write)

    def disconnect(self, engine_ids: Iterable[str]) -> set[str]:
        """Returns those that must wait: NIXL cannot drop a peer under a transfer, or while it loads another."""
        if self._handshake_futures:
            return set(engine_ids)
        in_use = self.peers_in_use()
        for engine_id in (set(engine_ids) - in_use) & self._remote_agents.keys():
            self._cleanup_remote_engine(engine_id)
        return in_use.intersection(engine_ids)

    def post_write(self, write: Write, handles: list[Any]) -> bool:
        """Whether every part was posted. `handles` gets each part that is under way, even if this raises."""
        source, key = [list(group) for group in write.source], write.handoff
        notification = f"{write.notify}:{count_blocks(write.target)}"
        target = RemoteMeta([list(group) for group in write.target], "", 0, write.to.engine_id, notification)
        physical = self._logical_to_kernel_block_ids(source, self._physical_blocks_per_logical_kv_block)
        self._engine_last_active[write.to.engine_id] = time.perf_counter()
        self._posted = handles
        try:
            self._xfer_blocks_for_req(key, ReqMeta(source, physical, self.world_size, remote=target))
            return bool(handles) and key not in self._send_failures
        finally:
            self._send_failures.discard(key)

    def complete_receive(self, request_id: str) -> None:
        """vLLM then does what the layout needs done to received blocks, and reports the request."""
        self._recving_transfers.setdefault(request_id, [])

    def abandon_receive(self, request_id: str) -> None:
        self._recving_metadata.pop(request_id, None)

    def get_kv_connector_stats(self) -> Any:
        if self._peers_reported != self._peers_met:
            self._peers_reported = self._peers_met
            self.xfer_stats.record_peer_slots(self._peers_reported)
        return super().get_kv_connector_stats()

    def _nixl_handshake(self, *args: Any, **kwargs: Any) -> Any:
        agents, clock_offset = super()._nixl_handshake(*args, **kwargs)
        self._peers_met += len(agents)
        return agents, clock_offset

    def _push_writer_loop(self) -> None:
        self.run_in_background()

    def _xfer_blocks(self, *args: Any, **kwargs: Any) -> None:
        if (handle := super()._xfer_blocks(*args, **kwargs)) is not None:
            self._posted.append(handle)  # and not returned, or vLLM would poll it too

    def _get_new_notifs(self) -> set[str]:
        return set()

    def _engines_with_inflight_transfers(self) -> set[str]:
        return self.peers_in_use()
