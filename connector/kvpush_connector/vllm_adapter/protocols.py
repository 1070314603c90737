"""Declares each part of vLLM and NIXL that the connector uses. `expectations` holds the real ones against these.

Those of the API server are in `server_protocols`.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from queue import Queue
from typing import Protocol, TypeVar

BlockIds = Sequence[Sequence[int]]  # for each cache group
Handshakes = Mapping[tuple[int, int], bytes]  # by pipeline stage and rank
T = TypeVar("T")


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
    logits_processors: object
    return_sampling_mask: bool

    def get_sliding_window(self) -> int | None: ...
    def get_total_num_kv_heads(self) -> int: ...
    def get_vocab_size(self) -> int: ...


class CacheConfig(Protocol):
    block_size: int

    @property
    def prefix_caching_hash_algo(self) -> str: ...

    cache_dtype: str
    kv_cache_size_tokens: int | None
    enable_extensible_kv_cache: bool


class SchedulerConfig(Protocol):
    max_num_seqs: int
    max_num_batched_tokens: int


class SpeculativeConfig(Protocol):
    method: str
    num_speculative_tokens: int
    draft_model_config: ModelConfig | None


class AttentionConfig(Protocol):
    backend: Enum | None  # none when vLLM chooses


class AuxOutputConfig(Protocol):
    enable_return_routed_experts: bool


class VllmConfig(Protocol):
    kv_transfer_config: TransferConfig
    parallel_config: ParallelConfig
    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    attention_config: AttentionConfig
    speculative_config: SpeculativeConfig | None
    lora_config: object | None
    watermark_config: object | None
    aux_output_config: AuxOutputConfig
    max_concurrent_batches: int


class CacheGroup(Protocol):
    layer_names: Sequence[str]


class KVCacheConfig(Protocol):
    num_blocks: int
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


class RequestStatus(Protocol):
    WAITING: object
    PREEMPTED: object
    RUNNING: object
    FINISHED_STOPPED: object
    FINISHED_LENGTH_CAPPED: object


class PrefillStats(Protocol):
    num_cached_tokens: int
    num_cache_creation_tokens: int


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
    prefill_stats: PrefillStats | None  # until its first output
    structured_output_request: StructuredRequest | None
    block_hashes: Sequence[bytes]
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
    def __len__(self) -> int: ...
    def peek_request(self) -> VllmRequest: ...
    def add_request(self, request: VllmRequest) -> None: ...
    def remove_requests(self, requests: Iterable[VllmRequest]) -> None: ...
    def prepend_request(self, request: VllmRequest) -> None: ...


class Tier(Protocol):
    def lookup(self, key: bytes, req_context: None) -> Enum: ...


class TierScheduler(Protocol):
    manager: Tier
    _block_id_to_pending_jobs: Mapping[int, object]


class TierConnector(Protocol):
    connector_scheduler: TierScheduler


class MultiConnector(Protocol):
    sub_connectors: Sequence[TierConnector]  # the last is the tier's


class Scheduler(Protocol):
    connector: MultiConnector  # if there is a tier
    defer_block_free: bool
    running: Sequence[VllmRequest]
    max_num_active_reqs: int  # from which it admits no more
    waiting: RequestQueue
    schedule: Callable[..., "SchedulerOutput"]


class Executor(Protocol):
    def collective_rpc(self, method: Callable[["Worker"], T]) -> list[T]: ...


class EngineCore(Protocol):
    vllm_config: VllmConfig
    model_executor: Executor
    scheduler: Scheduler  # only after its connector has been made
    input_queue: "Queue[tuple[object, object]]"
    output_queue: "Queue[tuple[int, object]]"
    structured_output_manager: GrammarManager
    engines_running: bool
    shutdown_state: int  # 0 until it is told to end

    def get_weight_version(self) -> str: ...


class EngineMessages(Protocol):
    """The module that defines what the core and the API server send each other."""

    EngineCoreRequestType: type[Enum]
    EngineCoreEventType: type[Enum]
    FinishReason: type[Enum]
    EngineCoreOutput: Callable[..., object]
    EngineCoreOutputs: Callable[..., object]


class RequestType(Protocol):
    WAKEUP: object
    ABORT: object


class EventType(Protocol):
    SCHEDULED: object


class FinishReason(Protocol):
    STOP: object
    LENGTH: object
    ABORT: object


class EngineOutput(Protocol):
    finish_reason: object
    stop_reason: object
    events: object
    trace_headers: object
    prefill_stats: object


class EngineOutputs(Protocol):
    outputs: Sequence[EngineOutput]
    weight_version: str


class Block(Protocol):
    block_id: int
    block_hash: bytes | None  # with its cache group
    ref_cnt: int
    is_null: bool


class BlocksByHash(Protocol):
    _cache: Mapping[bytes, object]

    def get_one_block(self, key: bytes) -> Block | None: ...


class BlockPool(Protocol):
    blocks: Sequence[Block]
    num_gpu_blocks: int
    hash_block_size: int
    enable_caching: bool
    cached_block_hash_to_block: BlocksByHash

    def get_num_free_blocks(self) -> int: ...
    def touch(self, blocks: Sequence[object]) -> None: ...
    def free_blocks(self, ordered_blocks: Iterable[object], evict_first: bool = False) -> None: ...
    def get_new_blocks(self, num_blocks: int) -> list[Block]: ...
    def _insert_block_hash(self, block_hash_with_group_id: bytes, block: Block, num_tokens: int | None) -> None: ...


class GroupManager(Protocol):
    block_size: int


class Coordinator(Protocol):
    single_type_managers: Sequence[GroupManager]

    def find_longest_cache_hit(
        self, block_hashes: list[bytes], max_cache_hit_length: int
    ) -> tuple[Sequence[Sequence[Block]], int, int]: ...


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
    def get_required_kvcache_layout(self, vllm_config: VllmConfig) -> str | None: ...
    def on_new_request(self, request: VllmRequest) -> None: ...
    def has_pending_push_work(self) -> bool: ...
    def has_pending_block_frees(self) -> bool: ...
    def register_kv_caches(self, kv_caches: Mapping[str, "Tensor"]) -> None: ...
    def get_transfer_results(self, finished_req_ids: set[str]) -> "TransferResults": ...
    def build_connector_worker_meta(self) -> object: ...


# A rank.


class Telemetry(Protocol):
    totalBytes: int
    descCount: int
    postDuration: float  # in microseconds


class AgentConfig(Protocol):
    sync_mode: object


class Tensor(Protocol):
    """PyTorch's, which is not checked. Nor is `GpuEvent`."""

    def new_empty(self, size: int) -> "Tensor": ...
    def data_ptr(self) -> int: ...


class NixlAgent(Protocol):
    def register_memory(self, reg_list: Sequence[Tensor]) -> object: ...
    def add_remote_agent(self, metadata: bytes) -> str: ...
    def remove_remote_agent(self, agent: str) -> None: ...
    def make_connection(self, remote_agent: str) -> None: ...
    def prep_xfer_dlist(self, agent_name: str, xfer_list: object, mem_type: str) -> object: ...
    def release_dlist_handle(self, handle: object) -> None: ...
    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: object,
        local_indices: object,
        remote_xfer_side: object,
        remote_indices: object,
        notif_msg: bytes,
    ) -> object: ...
    def get_xfer_descs(self, descs: Sequence[tuple[int, int, int]], mem_type: str) -> object: ...
    def initialize_xfer(
        self, operation: str, local_descs: object, remote_descs: object, remote_agent: str
    ) -> object: ...
    def transfer(self, handle: object) -> str: ...
    def check_xfer_state(self, handle: object) -> str: ...
    def get_xfer_telemetry(self, handle: object) -> Telemetry: ...
    def release_xfer_handle(self, handle: object) -> None: ...
    def send_notif(self, remote_agent_name: str, notif_msg: bytes) -> None: ...
    def get_new_notifs(self) -> Mapping[str, Sequence[bytes]]: ...


class LayerSpec(Protocol):
    block_size: int
    num_heads: int
    page_size_bytes: int
    page_size_padded: int | None
    tokens_per_state: float
    cache_role: str | None


class LayerConfig(Protocol):
    spec: LayerSpec


class AttentionKernel(Protocol):
    def get_name(self) -> str: ...
    def supported_kv_cache_layouts(self) -> object: ...


class Worker(Protocol):
    vllm_config: VllmConfig

    def get_supported_kv_cache_layouts(self) -> list[str]: ...


class WorkerBefore035(Protocol):
    def get_kv_cache_spec(self) -> Mapping[str, LayerSpec]: ...


class WorkerSince035(Protocol):
    def get_kv_cache_layer_configs(self) -> Mapping[str, LayerConfig]: ...


class StepCompletion(Protocol):
    """Since 0.36, the model runner holds a step's output back until its drafter has ended, if this is set."""

    requires_step_completion: bool


class TransferResults(Protocol):
    finished_recving: set[str]
    failed_recving: set[str]


class AgentMetadata(Protocol):
    num_blocks: int  # of the kernel's size


class StockStats(Protocol):
    data: dict[str, list[object]]

    def record_transfer(self, res: Telemetry) -> None: ...
    def record_failed_transfer(self) -> None: ...
    def record_failed_handshake(self) -> None: ...
    def record_kv_expired_req(self) -> None: ...
    def clone_and_reset(self) -> object: ...


class TransferMetadata(Protocol):
    """A module, as are the next two. Its classes are described by how they are called."""

    def RemoteMeta(self, block_ids: BlockIds, host: str, port: int, engine_id: str, request_id: str) -> object: ...
    def ReqMeta(self, local_block_ids: BlockIds, local_physical_block_ids: BlockIds, tp_size: int) -> object: ...


class ConnectorUtils(Protocol):
    def get_current_attn_backends(self, vllm_config: VllmConfig) -> list[AttentionKernel]: ...


class WorkerUtils(Protocol):
    def select_common_block_size(self, kv_manager_block_size: int, backends: list[AttentionKernel]) -> int: ...


class TransferRequest(Protocol):
    remote: object


class StockWorker(Protocol):
    """What we use of vLLM's push worker, and what `toolbox.ToolboxWorker` overrides."""

    nixl_wrapper: NixlAgent
    kv_cache_config: KVCacheConfig
    kv_cache_layout: str
    tp_rank: int
    world_size: int
    device_id: int
    use_host_buffer: bool
    xfer_stats: object
    _has_packed_cache: bool
    _layer_specs: Mapping[str, LayerSpec]
    _physical_blocks_per_logical_kv_block: int
    _push_writer_stop: threading.Event
    _remote_agents: dict[str, dict[tuple[int, int], str]]

    def add_remote_agent(self, nixl_agent_meta: AgentMetadata, *more: object) -> str: ...
    def _add_notif_only_remote_agent(self, metadata: AgentMetadata, *more: object) -> str: ...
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
    def _logical_to_kernel_block_ids(self, block_ids: BlockIds, split: int | Sequence[int], /) -> BlockIds: ...
    def _xfer_blocks_for_req(self, req_id: str, meta: object) -> None: ...
    def _push_writer_loop(self) -> None: ...


class StockWorkerSince036(Protocol):
    _physical_blocks_per_group: Sequence[int]
    _push_senders: Mapping[str, Mapping[int, int]]  # by engine id and stage


class GpuEvent(Protocol):
    def record(self) -> None: ...
    def query(self) -> bool: ...
