"""The base class of the connector, and the wrappers in which our own data travels with vLLM's steps."""

import multiprocessing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from kvpush_connector.contract import MULTI_CONNECTOR, Role
from kvpush_connector.vllm_adapter import kv_layout, protocols, request
from kvpush_connector.vllm_adapter.checks import importing_vllm
from kvpush_connector.vllm_adapter.core import Core, find_engine
from kvpush_connector.vllm_adapter.expectations import check_vllm
from kvpush_connector.vllm_adapter.layout import read_layout
from kvpush_connector.vllm_adapter.protocols import ConnectorOutput, KVCacheConfig, SchedulerOutput, VllmConfig
from kvpush_connector.vllm_adapter.rank import Rank
from kvpush_connector.vllm_adapter.stats import PushPromMetrics, PushStats
from kvpush_connector.vllm_adapter.survey import survey_ranks

with importing_vllm():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import base
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector, NixlPushConnector
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata
    from vllm.sampling_params import SamplingParams
    from vllm.v1 import engine
    from vllm.v1.request import Request

# vLLM loads the connector's class while it reads its flags, which is long before it has loaded a model.
if multiprocessing.parent_process() is None:
    check_vllm()

MADE_UP_PROMPT = [0] * 4096  # longer than the end of a prompt that any model leaves to decode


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

    def bind_kv_cache_manager(self, kv_cache_manager: protocols.CacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        assert self.core
        self.core.bind(kv_cache_manager)
        self.core.check_receives(request.Request(Request("kvpush-check", MADE_UP_PROMPT, SamplingParams(), None)))

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        """vLLM asks in the engine core, once the ranks have loaded the model."""
        core = find_engine()
        if core.vllm_config.kv_transfer_config.kv_connector == MULTI_CONNECTOR:
            return kv_layout.BY_LAYER  # which vLLM's offloading connector demands
        return kv_layout.choose_layout(survey_ranks(core), vllm_config.cache_config.cache_dtype)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, object] | None = None) -> PushStats:
        return PushStats(data=data or {})

    @classmethod
    def build_prom_metrics(cls, *args: object, **kwargs: object) -> PushPromMetrics:
        return PushPromMetrics(*args, **kwargs)


def _check(config: VllmConfig) -> None:
    read_layout(config)  # now, so that it cannot fail later in the API server
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise ValueError("KVPushConnector does not support context parallelism")
    if parallel.data_parallel_size > 1 and not parallel.data_parallel_external_lb:
        raise ValueError("KVPushConnector needs a server for each data-parallel rank: give each --data-parallel-rank")
