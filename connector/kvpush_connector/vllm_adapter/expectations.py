"""Says which of vLLM's classes each protocol describes, and checks them all before the model loads.

`python -m kvpush_connector.vllm_adapter.expectations` lists every difference, and starts no engine.
"""

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache

from kvpush_connector import vllm_adapter
from kvpush_connector.compatibility import UnknownVllm
from kvpush_connector.vllm_adapter import protocols as engine
from kvpush_connector.vllm_adapter import server_protocols as server
from kvpush_connector.vllm_adapter.checks import differences
from kvpush_connector.vllm_adapter.versions import is_at_least

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
PUSH_WORKER = f"{CONNECTORS}.nixl.push_worker:NixlPushConnectorWorker"
WORKER = "vllm.v1.worker.worker_base:WorkerBase"

# A protocol with no class here describes what only another version has.
IN_THE_ENGINE: dict[type, str | None] = {
    engine.VllmConfig: "vllm.config:VllmConfig",
    engine.TransferConfig: "vllm.config:KVTransferConfig",
    engine.ParallelConfig: "vllm.config:ParallelConfig",
    engine.ModelConfig: "vllm.config:ModelConfig",
    engine.CacheConfig: "vllm.config:CacheConfig",
    engine.SchedulerConfig: "vllm.config:SchedulerConfig",
    engine.SpeculativeConfig: "vllm.config:SpeculativeConfig",
    engine.AttentionConfig: "vllm.config:AttentionConfig",
    engine.AuxOutputConfig: "vllm.config.aux_output:AuxOutputConfig",
    engine.KVCacheConfig: "vllm.v1.kv_cache_interface:KVCacheConfig",
    engine.CacheGroup: "vllm.v1.kv_cache_interface:KVCacheGroup" + ("" if is_at_least("0.35") else "Spec"),
    engine.LayerSpec: "vllm.v1.kv_cache_interface:MLAAttentionSpec",
    engine.LayerConfig: "vllm.v1.kv_cache_interface:KVCacheLayerConfig" if is_at_least("0.35") else None,
    engine.Adapter: "vllm.lora.request:LoRARequest",
    engine.Media: "vllm.multimodal.inputs:MultiModalFeatureSpec",
    engine.MediaPosition: "vllm.multimodal.inputs:PlaceholderRange",
    engine.HasPrompt: "vllm.v1.request:Request",
    engine.Sampling: "vllm.sampling_params:SamplingParams",
    engine.Grammar: "vllm.v1.structured_output.backend_types:StructuredOutputGrammar",
    engine.StructuredRequest: "vllm.v1.structured_output.request:StructuredOutputRequest",
    engine.GrammarManager: "vllm.v1.structured_output:StructuredOutputManager",
    engine.VllmRequest: "vllm.v1.request:Request",
    engine.PrefillStats: "vllm.v1.metrics.stats:PrefillStats",
    engine.RequestStatus: "vllm.v1.request:RequestStatus",
    engine.RequestQueue: "vllm.v1.core.sched.request_queue:RequestQueue",
    engine.Scheduler: "vllm.v1.core.sched.scheduler:Scheduler",
    engine.SchedulerOutput: "vllm.v1.core.sched.output:SchedulerOutput",
    engine.EngineCore: "vllm.v1.engine.core:EngineCoreProc",
    engine.Executor: "vllm.v1.executor.abstract:Executor",
    engine.EngineMessages: "vllm.v1.engine",
    engine.EngineOutput: "vllm.v1.engine:EngineCoreOutput",
    engine.EngineOutputs: "vllm.v1.engine:EngineCoreOutputs",
    engine.RequestType: "vllm.v1.engine:EngineCoreRequestType",
    engine.EventType: "vllm.v1.engine:EngineCoreEventType",
    engine.FinishReason: "vllm.v1.engine:FinishReason",
    engine.BlockPool: "vllm.v1.core.block_pool:BlockPool",
    engine.Block: "vllm.v1.core.kv_cache_utils:KVCacheBlock",
    engine.BlocksByHash: "vllm.v1.core.block_pool:BlockHashToBlockMap",
    engine.MultiConnector: f"{CONNECTORS}.multi_connector:MultiConnector",
    engine.TierConnector: f"{CONNECTORS}.offloading_connector:OffloadingConnector",
    engine.TierScheduler: f"{CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler",
    engine.Tier: "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager",
    engine.GroupManager: "vllm.v1.core.single_type_kv_cache_manager:FullAttentionManager",
    engine.Coordinator: "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator",
    engine.CacheManager: "vllm.v1.core.kv_cache_manager:KVCacheManager",
    engine.AllocatedBlocks: "vllm.v1.core.kv_cache_manager:KVCacheBlocks",
    engine.ConnectorOutput: "vllm.v1.outputs:KVConnectorOutput",
    engine.ConnectorHooks: f"{CONNECTORS}.nixl.connector:NixlPushConnector",
    engine.StockScheduler: f"{CONNECTORS}.nixl.push_scheduler:NixlPushConnectorScheduler",
    engine.StockWorker: PUSH_WORKER,
    engine.StockWorkerSince036: PUSH_WORKER if is_at_least("0.36") else None,
    engine.StepCompletion: "vllm.v1.worker.gpu.kv_connector:KVConnector" if is_at_least("0.36") else None,
    engine.StockStats: f"{CONNECTORS}.nixl.stats:NixlKVConnectorStats",
    engine.AgentMetadata: f"{CONNECTORS}.nixl.metadata:NixlAgentMetadata",
    engine.TransferMetadata: f"{CONNECTORS}.nixl.metadata",
    engine.TransferRequest: f"{CONNECTORS}.nixl.metadata:ReqMeta",
    engine.ConnectorUtils: "vllm.distributed.kv_transfer.kv_connector.utils",
    engine.WorkerUtils: "vllm.v1.worker.utils",
    engine.TransferResults: f"{CONNECTORS}.base:KVConnectorTransferResults",
    engine.AttentionKernel: "vllm.v1.attention.backend:AttentionBackend",
    engine.Worker: WORKER,
    engine.WorkerBefore035: None if is_at_least("0.35") else WORKER,
    engine.WorkerSince035: WORKER if is_at_least("0.35") else None,
    engine.NixlAgent: "nixl._api:nixl_agent",
    engine.AgentConfig: "nixl._api:nixl_agent_config",
    engine.Telemetry: "nixl._bindings:nixlXferTelemetry",
}
IN_THE_API_SERVER: dict[type, str | None] = {
    server.SamplingParams: "vllm.sampling_params:SamplingParams",
    server.CoreRequest: "vllm.v1.engine:EngineCoreRequest",
    server.TokenLogprob: "vllm.logprobs:Logprob",
    server.CompletionOutput: "vllm.outputs:CompletionOutput",
    server.RequestOutput: "vllm.outputs:RequestOutput",
    server.RequestTimes: "vllm.v1.metrics.stats:RequestStateStats",
    server.Detokenizer: "vllm.v1.engine.detokenizer:IncrementalDetokenizer",
    server.LogprobsProcessor: "vllm.v1.engine.logprobs:LogprobsProcessor",
    server.RequestState: "vllm.v1.engine.output_processor:RequestState",
    server.OutputProcessor: "vllm.v1.engine.output_processor:OutputProcessor",
    server.CoreClient: "vllm.v1.engine.core_client:AsyncMPClient",
    server.EngineClient: "vllm.v1.engine.async_llm:AsyncLLM",
    server.Counter: "vllm.utils.counter:AtomicCounter",
    server.ServingModels: "vllm.entrypoints.openai.models.serving:OpenAIServingModels",
    server.Refusals: "vllm.exceptions",
    server.RefusalsSince035: "vllm.v1.engine.exceptions" if is_at_least("0.35") else None,
    server.Flags: "vllm.entrypoints.common.cli_args:FrontendArgs",
    server.Routes: "fastapi:APIRouter",
    server.App: "fastapi:FastAPI",
}


@cache
def check_vllm(with_engine: bool = True) -> None:
    """Raises if a part of vLLM that kvpush uses has changed. Beside a stock connector, only the API server's count."""
    if found := list(_differences(IN_THE_API_SERVER | (IN_THE_ENGINE if with_engine else {}))):
        raise UnknownVllm(f"this vLLM is not as expected: {'; '.join(found)}")


def _differences(classes: dict[type, str | None]) -> Iterator[str]:
    for protocol, name in classes.items():
        try:
            yield from differences(pkgutil.resolve_name(name), protocol) if name else ()
        except (ImportError, AttributeError) as error:
            yield f"it has no {name} ({error})"


def _failed_imports() -> Iterator[str]:
    for module in pkgutil.iter_modules(vllm_adapter.__path__, f"{vllm_adapter.__name__}."):
        try:
            importlib.import_module(module.name)
        except UnknownVllm as error:
            if error.__cause__:  # and not the check above, which `hooks` runs too
                yield str(error.__cause__)


if __name__ == "__main__":
    findings = dict.fromkeys([*_differences(IN_THE_API_SERVER | IN_THE_ENGINE), *_failed_imports()])
    print(*findings, sep="\n", end="\n" * bool(findings))
    sys.exit(bool(findings))
