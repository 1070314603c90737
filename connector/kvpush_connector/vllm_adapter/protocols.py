"""Declares each part of vLLM and NIXL that the connector uses. `checks.require` tests the real ones against these.

Those of the API server are in `server_protocols`.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from queue import Queue
from typing import Protocol

BlockIds = Sequence[Sequence[int]]  # for each cache group
Handshakes = Mapping[tuple[int, int], bytes]  # by pipeline stage and rank


# The configuration, which every process has.


class TransferConfig(Protocol):
    engine_id: str
    kv_role: str
    kv_connector: str
    kv_connector_extra_config: Mapping[str, object]


class ParallelConfig(Protocol):
    tensor_parallel_size: int
    data_parallel_size: int
    data_parallel_rank: int
    data_parallel_external_lb: bool
    pipeline_parallel_size: int
    decode_context_parallel_size: int
    prefill_context_parallel_size: int


class ModelConfig(Protocol):
    model: str
    dtype: object
    max_model_len: int
    use_mla: bool
    is_hybrid: bool
    attention_chunk_size: int | None
    hf_text_config: object

    def get_sliding_window(self) -> int | None: ...
    def get_total_num_kv_heads(self) -> int: ...
    def get_vocab_size(self) -> int: ...


class CacheConfig(Protocol):
    block_size: int
    cache_dtype: str


class SchedulerConfig(Protocol):
    max_num_seqs: int
    max_num_batched_tokens: int


class SpeculativeConfig(Protocol):
    method: str
    num_speculative_tokens: int
    draft_model_config: ModelConfig | None


class AttentionConfig(Protocol):
    backend: Enum | None  # none when vLLM chooses


class VllmConfig(Protocol):
    kv_transfer_config: TransferConfig
    parallel_config: ParallelConfig
    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    attention_config: AttentionConfig
    speculative_config: SpeculativeConfig | None
    lora_config: object | None


class CacheGroup(Protocol):
    layer_names: Sequence[str]


class KVCacheConfig(Protocol):
    transfer_group_ids: Sequence[int]
    transfer_groups: Sequence[CacheGroup]


# The engine core.


class Adapter(Protocol):
    lora_name: str
    lora_path: str


class MediaPosition(Protocol):
    offset: int
    length: int


class Media(Protocol):
    identifier: str
    mm_position: MediaPosition


class HasPrompt(Protocol):
    prompt_token_ids: list[int] | None
    lora_request: Adapter | None
    mm_features: Sequence[Media] | None
    cache_salt: str | None


class Grammar(Protocol):
    accept_tokens: Callable[[str, list[int]], bool]


class StructuredRequest(Protocol):
    grammar: Grammar


class Sampling(Protocol):
    """A msgspec struct."""

    temperature: float
    seed: int | None
    extra_args: dict[str, object] | None


class VllmRequest(Protocol):
    request_id: str
    client_index: int
    priority: int
    sampling_params: Sampling | None
    output_token_ids: Sequence[int]
    stop_reason: object
    trace_headers: object
    prompt_token_ids: list[int] | None
    max_tokens: int
    prefill_stats: object
    structured_output_request: StructuredRequest | None
    num_prompt_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    status: object
    kv_transfer_params: object
    abort_immediately: bool
    lora_request: Adapter | None
    mm_features: Sequence[Media] | None
    cache_salt: str | None

    def append_output_token_ids(self, token_ids: list[int]) -> None: ...
    def record_event(self, event_type: object) -> None: ...
    def take_events(self) -> object: ...
    def take_prefill_stats(self) -> object: ...


class GrammarManager(Protocol):
    def accept_tokens(self, request: VllmRequest, new_token_ids: list[int]) -> bool: ...


class RequestQueue(Protocol):
    def __iter__(self) -> Iterator[VllmRequest]: ...
    def remove_request(self, request: VllmRequest) -> None: ...
    def prepend_request(self, request: VllmRequest) -> None: ...


class Scheduler(Protocol):
    waiting: RequestQueue

    def add_request(self, request: VllmRequest) -> None: ...


class BuiltEngineCore(Protocol):
    """What the core has only after its connector has been made."""

    scheduler: Scheduler


class EngineCore(Protocol):
    input_queue: "Queue[tuple[object, object]]"
    output_queue: "Queue[tuple[int, object]]"
    structured_output_manager: GrammarManager
    engines_running: bool

    def get_weight_version(self) -> str: ...


class EngineMessages(Protocol):
    """The module that defines what the core and the API server send each other."""

    EngineCoreRequestType: type[Enum]
    EngineCoreEventType: type[Enum]
    FinishReason: type[Enum]
    EngineCoreOutput: Callable[..., object]
    EngineCoreOutputs: Callable[..., object]


class BlockPool(Protocol):
    blocks: Sequence[object]
    num_gpu_blocks: int

    def get_num_free_blocks(self) -> int: ...
    def touch(self, blocks: Sequence[object]) -> None: ...
    def free_blocks(self, ordered_blocks: Iterable[object]) -> None: ...


class GroupManager(Protocol):
    block_size: int


class Coordinator(Protocol):
    single_type_managers: Sequence[GroupManager]


class CacheManager(Protocol):
    block_pool: BlockPool
    coordinator: Coordinator

    def get_block_ids(self, request_id: str) -> BlockIds: ...
    def allocate_slots(
        self,
        request: VllmRequest,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: None = None,
        num_lookahead_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
    ) -> object: ...


class AllocatedBlocks(Protocol):
    def get_unhashed_block_ids_all_groups(self) -> BlockIds: ...


class SchedulerOutput(Protocol):
    num_scheduled_tokens: Mapping[str, int]


class ConnectorOutput(Protocol):
    finished_recving: set[str] | None
    kv_connector_worker_meta: object


class StockScheduler(Protocol):
    block_size: int
    blocks_per_sw: Sequence[int]
    kv_cache_config: KVCacheConfig

    def on_new_request(self, request: VllmRequest) -> None: ...
    def get_num_new_matched_tokens(self, request: VllmRequest, num_computed_tokens: int) -> tuple[int, bool]: ...
    def get_exchange_clipped_blocks(self, block_ids: BlockIds) -> BlockIds: ...
    def _prefill_backoff(self) -> int: ...
    def _nixl_handshake_listener(
        self, encoded_data: Handshakes, ready_event: threading.Event, stop_event: threading.Event, host: str, port: int
    ) -> None: ...


class ConnectorHooks(Protocol):
    """The hooks that are newer than the rest of the connector API, and that we could not do without."""

    def bind_kv_cache_manager(self, kv_cache_manager: CacheManager) -> None: ...
    def on_new_request(self, request: VllmRequest) -> None: ...
    def has_pending_push_work(self) -> bool: ...
    def has_pending_block_frees(self) -> bool: ...
    def get_transfer_results(self, finished_req_ids: set[str]) -> "TransferResults": ...
    def build_connector_worker_meta(self) -> object: ...


# A rank.


class Telemetry(Protocol):
    totalBytes: int
    descCount: int
    postDuration: float  # in microseconds


class AgentConfig(Protocol):
    sync_mode: object


class NixlAgent(Protocol):
    def make_connection(self, remote_agent: str) -> None: ...
    def check_xfer_state(self, handle: object) -> str: ...
    def get_xfer_telemetry(self, handle: object) -> Telemetry: ...
    def release_xfer_handle(self, handle: object) -> None: ...
    def get_new_notifs(self) -> Mapping[str, Sequence[bytes]]: ...


class LayerSpec(Protocol):
    page_size_bytes: int


class TransferResults(Protocol):
    finished_recving: set[str]
    failed_recving: set[str]


class StockWorkerMethods(Protocol):
    """The methods that we call on vLLM's push worker, and those that `rank.ToolboxWorker` overrides."""

    def start_load_kv(self, metadata: object) -> None: ...
    def get_transfer_results(self) -> TransferResults: ...
    def add_remote_agent(self, nixl_agent_meta: object, remote_tp_rank: int) -> str: ...
    def _add_notif_only_remote_agent(self, metadata: object) -> str: ...
    def _nixl_handshake(
        self,
        host: str,
        port: int,
        remote_tp_size: int,
        expected_engine_id: str,
        remote_dcp_size: int = 1,
        remote_pp_size: int = 1,
        notif_agents_only: bool = False,
    ) -> tuple[Mapping[tuple[int, int], object], float]: ...
    def _cleanup_remote_engine(self, engine_id: str) -> None: ...
    def _logical_to_kernel_block_ids(self, block_ids: BlockIds, ratio: int) -> BlockIds: ...
    def _xfer_blocks_for_req(self, req_id: str, meta: object) -> None: ...
    def _xfer_blocks(self, read_spec: object) -> object: ...
    def _try_release_xfer_handle(self, req_id: str, handle: object) -> bool: ...
    def _get_new_notifs(self) -> set[str]: ...
    def _push_writer_loop(self) -> None: ...


class StockWorker(StockWorkerMethods, Protocol):
    nixl_wrapper: NixlAgent
    kv_cache_config: KVCacheConfig
    block_size: int
    tp_rank: int
    world_size: int
    device_id: int
    use_host_buffer: bool
    xfer_stats: object
    _layer_specs: Mapping[str, LayerSpec]
    _physical_blocks_per_logical_kv_block: int
    _push_writer_stop: threading.Event
    _recving_metadata: dict[str, object]
    _recving_transfers: dict[str, list[object]]
    _remote_agents: dict[str, dict[tuple[int, int], str]]
    _send_failures: set[str]


class GpuEvent(Protocol):
    def record(self) -> None: ...
    def query(self) -> bool: ...
