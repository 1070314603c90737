"""What kvpush's routes read from vLLM's API server. It does not import vLLM.

It also runs beside the stock connectors, on any vLLM, so only `layout` relies on a qualified version.
"""

import os
from functools import cache

from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.contract import Connector, HttpOptions, Layout, Progress, Role, handoff_config
from kvpush_connector.vllm_adapter.answer_flags import digest_of_answer_flags
from kvpush_connector.vllm_adapter.layout import read_layout
from kvpush_connector.vllm_adapter.server_protocols import App

# Where vLLM logs the error that ends an engine, and in what words.
FATAL_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
FATAL_MESSAGES = ("failed to start", "fatal error", "WorkerProc failed", "WorkerProc hit an exception")
# Likewise, that the weights are loaded, and that the model has had its first run.
LOADED_LOGGERS = tuple(
    f"vllm.v1.worker.{each}" for each in ("gpu.model_runner", "gpu_model_runner", "cpu.standalone_model_runner")
)
LOADED_MESSAGE = "Model loading took"
KV_CACHE_LOGGERS, KV_CACHE_MESSAGE = ("vllm.v1.core.kv_cache_utils",), "KV cache size"


class Server:
    def __init__(self, app: App) -> None:
        self._state = app.state
        config = app.state.vllm_config
        transfer, parallel = config.kv_transfer_config, config.parallel_config
        self.data_rank, self.role = parallel.data_parallel_rank, Role.of(transfer.kv_role)
        # vLLM adds the suffix only in its core.
        self.engine_id = transfer.engine_id + (f"_dp{self.data_rank}" if parallel.data_parallel_size > 1 else "")
        handoff = handoff_config(vars(transfer))
        self.connector = Connector(handoff["kv_connector"].removesuffix("Connector"))
        backends = handoff.get("kv_connector_extra_config", {}).get("backends")
        self.backend = ",".join(backends) if isinstance(backends, list) else "UCX"
        self.ranks, self.stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        self.max_requests = config.scheduler_config.max_num_seqs
        self.kv_cache_tokens: int | None = getattr(config.cache_config, "kv_cache_size_tokens", None)
        window = config.model_config.get_sliding_window()
        self.has_sliding_window = bool(window and window < config.model_config.max_model_len)
        self.http_options = _http_options(app.state.args)
        self.answer_flags = digest_of_answer_flags(app.state.args, self.stores_responses)
        self.has_lora = config.lora_config is not None
        self.logs_requests = not getattr(app.state.args, "disable_uvicorn_access_log", False)

    @property
    def layout(self) -> Layout | None:
        return read_layout(self._state.vllm_config) if is_qualified() else None

    @property
    def stores_responses(self) -> bool:
        return bool(getattr(getattr(self._state, "openai_serving_responses", None), "enable_store", False))

    def progress_of(self, handoff: str) -> Progress:
        """Returns a request's progress as the API server sees it. A stock connector's core cannot be asked."""
        for request_id, request in self._state.engine_client.output_processor.request_states.items():
            if handoff in request_id:
                return Progress.WAITING if request.is_prefilling else Progress.GENERATING
        return Progress.UNKNOWN


def _http_options(flags: object) -> HttpOptions:
    def words(name: str) -> tuple[str, ...]:
        """vLLM takes any JSON for these flags."""
        given = getattr(flags, name, None) or ()
        return tuple(map(str, given if isinstance(given, list | tuple) else [given]))

    return HttpOptions(
        allowed_origins=words("allowed_origins"),
        allowed_methods=words("allowed_methods"),
        allowed_headers=words("allowed_headers"),
        allow_credentials=bool(getattr(flags, "allow_credentials", False)),
        keep_alive_seconds=max(0, getattr(flags, "sse_keep_alive_interval", 0)),
        traces_endpoint=getattr(flags, "otlp_traces_endpoint", None),
        traces_protocol=os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc"),
    )


@cache
def is_qualified() -> bool:
    """It can be false only beside a stock connector, which then runs without what needs vLLM's private parts."""
    try:
        check_vllm_version()
        from kvpush_connector.vllm_adapter.expectations import check_vllm  # which needs a vLLM to be installed

        check_vllm(with_engine=False)
    except UnknownVllm:
        return False
    return True
