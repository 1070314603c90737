"""Declares each part of vLLM's API server that kvpush uses, as `protocols` does for the core and the ranks."""

from collections.abc import AsyncGenerator, Callable, Mapping, MutableSequence, Sequence
from typing import Protocol

from kvpush_connector.asgi import AsgiApp
from kvpush_connector.vllm_adapter.protocols import Adapter, HasPrompt, Sampling, VllmConfig


class SamplingParams(Sampling, Protocol):
    max_tokens: int | None
    prompt_logprobs: int | None


class CoreRequest(HasPrompt, Protocol):
    request_id: str
    sampling_params: SamplingParams | None  # none for an embedding
    prompt_embeds: object


class TokenLogprob(Protocol):
    logprob: float
    rank: int | None
    decoded_token: str | None


class CompletionOutput(Protocol):
    token_ids: Sequence[int]
    logprobs: Sequence[Mapping[int, TokenLogprob]] | None
    finish_reason: str | None


class RequestTimes(Protocol):
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float


class RequestOutput(Protocol):
    metrics: RequestTimes | None
    kv_transfer_params: dict[str, object] | None
    outputs: Sequence[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None
    num_cache_creation_tokens: int | None


Outputs = AsyncGenerator[RequestOutput, None]


class Detokenizer(Protocol):
    def num_output_tokens(self) -> int: ...
    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None: ...


class LogprobsProcessor(Protocol):
    logprobs: MutableSequence[Mapping[int, TokenLogprob]] | None


class RequestState(Protocol):
    is_prefilling: bool
    prompt_len: int
    request_index: int  # among its prompt's sequences
    parent_req: object  # set for each of several sequences
    detokenizer: Detokenizer
    logprobs_processor: LogprobsProcessor

    def make_request_output(
        self, new_token_ids: list[int], pooling_output: None, finish_reason: None, stop_reason: None
    ) -> RequestOutput | None: ...


class OutputProcessor(Protocol):
    request_states: Mapping[str, RequestState]

    def abort_requests(self, request_ids: Sequence[str], internal: bool) -> object: ...


class CoreClient(Protocol):
    async def add_request_async(self, request: CoreRequest) -> None: ...


class EngineClient(Protocol):
    output_processor: OutputProcessor
    engine_core: CoreClient
    errored: bool
    generate: Callable[..., Outputs]

    def shutdown(self, timeout: float | None = None) -> None: ...
    async def collective_rpc(self, method: str, timeout: None, args: tuple[object, ...]) -> list[str | None]: ...
    async def remove_lora(self, lora_id: int) -> bool: ...


class Counter(Protocol):
    def inc(self, num: int = 1) -> int: ...


class ServingModels(Protocol):
    lora_requests: dict[str, Adapter]
    lora_id_counter: Counter

    def is_base_model(self, model_name: str) -> bool: ...


class Refusals(Protocol):
    """vLLM's exceptions for a request that it turns away, and that another engine may take."""

    GracefulHTTPError: type[Exception]
    RetryableRequestError: type[Exception]


class RefusalsSince035(Protocol):
    EngineUnhealthyError: type[Exception]


class Flags(Protocol):
    """Those of `vllm serve` that kvpush reads."""

    allowed_origins: object
    allowed_methods: object
    allowed_headers: object
    allow_credentials: bool
    sse_keep_alive_interval: float
    disable_uvicorn_access_log: bool


class AppState(Protocol):
    """It has no class to check. The first request reads them, and that is the pod's startup probe."""

    args: Flags
    vllm_config: VllmConfig
    engine_client: EngineClient
    openai_serving_models: ServingModels


class Routes(Protocol):
    middleware_stack: AsgiApp


class App(Protocol):
    state: AppState
    router: Routes
    exception_handlers: Mapping[object, object]
