"""The base class of the connector, and the wrappers in which our own data travels with vLLM's steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from kvpush_connector.compatibility import UnknownVllm
from kvpush_connector.contract import Role
from kvpush_connector.vllm_adapter import protocols, request
from kvpush_connector.vllm_adapter.checks import importing_vllm, require
from kvpush_connector.vllm_adapter.core import Core
from kvpush_connector.vllm_adapter.layout import check_config, read_layout
from kvpush_connector.vllm_adapter.protocols import ConnectorOutput, KVCacheConfig, SchedulerOutput, VllmConfig
from kvpush_connector.vllm_adapter.rank import Rank
from kvpush_connector.vllm_adapter.stats import PushPromMetrics, PushStats

with importing_vllm():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import base
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector, NixlPushConnector
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata
    from vllm.v1 import engine, outputs
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched import output
    from vllm.v1.core.sched.request_queue import RequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request, RequestStatus


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self: ...


Orders = TypeVar("Orders")
Report = TypeVar("Report", bound=Mergeable)


class ToRanks(NixlConnectorMetadata, Generic[Orders]):
    def __init__(self, orders: Orders) -> None:
        super().__init__()
        self.orders = orders


@dataclass
class FromRanks(base.KVConnectorWorkerMetadata, Generic[Report]):
    report: Report

    def aggregate(self, other: "FromRanks[Report]") -> "FromRanks[Report]":
        return FromRanks(self.report.merge(other.report))


def scheduled_tokens(step: SchedulerOutput) -> Mapping[str, int]:
    """How many tokens the step computes for each of its requests."""
    return step.num_scheduled_tokens


def read_step_output(step: ConnectorOutput, kind: type[Report]) -> tuple[Report | None, set[str]]:
    """The ranks' report, and the requests whose receive has ended on every rank, well or badly."""
    meta = step.kv_connector_worker_meta
    return meta.report if isinstance(meta, FromRanks) else None, step.finished_recving or set()


class ConnectorBase(NixlPushConnector):
    """vLLM builds one in the engine core, which has `core`, and one on each rank, which has `rank`."""

    core: Core | None = None
    rank: Rank | None = None

    def __init_subclass__(cls) -> None:
        """Registers the connector by name, which is how a MultiConnector finds its children's statistics."""
        KVConnectorFactory.register_connector(cls.__name__, cls.__module__, cls.__name__)

    def __init__(self, vllm_config: VllmConfig, role: object, kv_cache_config: KVCacheConfig) -> None:
        _check(vllm_config)
        self.own_role = Role.of(vllm_config.kv_transfer_config.kv_role)
        if role == base.KVConnectorRole.WORKER:
            # The parent would build a stock worker first, and with it a second NIXL agent.
            NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
            self.rank = Rank(vllm_config, kv_cache_config)
            self.connector_worker = self.rank.toolbox
        else:
            super().__init__(vllm_config, role, kv_cache_config)
            self.core = Core(self.connector_scheduler, vllm_config, engine)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, object] | None = None) -> PushStats:
        return PushStats(data=data or {})

    @classmethod
    def build_prom_metrics(cls, *args: object, **kwargs: object) -> PushPromMetrics:
        return PushPromMetrics(*args, **kwargs)


def _check(config: VllmConfig) -> None:
    check_config(config)
    read_layout(config)  # now, so that it cannot fail later in the API server
    require(NixlPushConnector, protocols.ConnectorHooks)
    require(Request, protocols.VllmRequest)
    require(engine, protocols.EngineMessages)
    require(KVCacheBlocks, protocols.AllocatedBlocks)
    require(Scheduler, protocols.Scheduler)
    require(RequestQueue, protocols.RequestQueue)
    require(output.SchedulerOutput, SchedulerOutput)
    require(outputs.KVConnectorOutput, ConnectorOutput)
    if missing := {request.RUNNING, *request.COMPLETE} - set(map(str, RequestStatus)):
        raise UnknownVllm(f"this vLLM's requests have no status {min(missing)}")
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise ValueError("KVPushConnector does not support context parallelism")
    if parallel.data_parallel_size > 1 and not parallel.data_parallel_external_lb:
        raise ValueError("KVPushConnector needs a server for each data-parallel rank: give each --data-parallel-rank")
