"""The router's Prometheus metrics."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    Summary,
    disable_created_metrics,
    generate_latest,
)

from kvpush_common import router_contract as names
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.outcome import EndpointFailed, Failure, Trouble
from kvpush_router.scheduling.placement import Reason

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
RESUME_CAUSES = {Trouble.ABSENT: "drained", Trouble.CRASHED: "crashed", Trouble.LOST: "lost"}  # any other is "lost"
FAILED_HANDOFF = "handoff"  # after the first token
MOST_TENANT_LABELS = 256
OTHER_TENANTS = "(other)"  # which no tenant can be named


class Result(StrEnum):
    """How a request to generate ended."""

    GOOD = "good"  # served, within the objectives if there are any
    LATE = "late"
    SHED = "shed"  # with a 429, for want of room
    OVER_QUOTA = "over_quota"
    LEFT = "left"  # by its client
    ERROR = "error"


@dataclass
class _WithoutOtherTenants:
    registry: CollectorRegistry
    tenants: Collection[str]

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            family.samples = [
                s for s in family.samples if "tenant" not in s.labels or s.labels["tenant"] in self.tenants
            ]
            yield family


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._pairs: set[tuple[str, str]] = set()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvpush_router_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"kvpush_router_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"kvpush_router_{name}_seconds", text, buckets=SECONDS, registry=registry)

        requests = counter("requests", "Requests ended; 499 means that the client left.", "route", "status")
        self.server_errors = counter("server_errors", "Requests that ended with a 5xx, unless the model is suspended.")
        outcome, kind = ["prefill", "decode", "outcome"], ["prefill", "decode", "kind"]
        self._handoffs = Counter(names.HANDOFFS, "Users' handoffs that have ended.", outcome, registry=registry)
        self._probes = Counter(names.PROBES, "Synthetic handoffs that have ended.", outcome, registry=registry)
        timed = "With a stock connector: from prefill's answer to decode's first event."
        self._seconds = Summary(names.TRANSFER_SECONDS, timed, kind, registry=registry)
        self._tokens = Counter(names.TRANSFER_TOKENS, "The prompt tokens of those timed.", kind, registry=registry)
        self._slow_pushes = counter("slow_pushes", "Times that a slow push made it avoid a pair.", "prefill", "decode")
        self.plan_version = gauge("plan_version", "The pairing plan in use; 0 for none.")
        self.fallbacks = counter("fallbacks", "Requests served on one engine for want of a working pair.", "reason")
        self.unsplit = counter("unsplit_requests", "Requests served on one engine by choice.", "reason")
        self.stand_ins = counter("stand_in_requests", "Requests whose prefill leg went to a decode engine.")
        self.late = counter("late_requests", "Requests placed where they were not expected to meet the objectives.")
        cache_use = counter("cached_tokens", "Prompt tokens that were sent before, by what became of them.", "use")
        self._cache_use = [cache_use.labels(use) for use in ("reused", "moved", "recomputed")]
        self.broken_streams = counter("broken_streams", "Streams that ended with the router's error event.")
        self._resumed = counter("resumed_streams", "Times that a stream went on, on another engine.", "cause")
        self.stalled_clients = counter("stalled_clients", "Clients cut off for not reading or uploading.", "phase")
        self.task_failures = counter("task_failures", "Exceptions in the router's background tasks.", "task")
        self._loop_busy = counter("loop_busy_seconds", "CPU time of the event loop. At a rate of 1 it is saturated.")
        self._loop_seconds = 0.0
        self.body_bytes = gauge("body_bytes", "Bytes of requests and answers that the router holds.")
        self._resume_gap = seconds("resume", "Time from noticing that a stream's engine is lost to its next event.")
        self.engines = gauge("engines", "Engines that can take requests.", "role")
        self.endpoints = gauge("endpoints", "The endpoints of those engines.", "role")
        self.pairs = gauge("pairs", "Pairs that are warm, and can take requests.")
        self.queued = gauge("queued_requests", "Requests that wait for room on an engine.")
        self.active = gauge("active_requests", "Requests under way, queued ones included.")
        self.first_byte = seconds("first_byte", "Time to a stream's first event, queueing and retries included.")
        self._results = counter("results", "Requests to generate that have ended.", "result")
        self._stages = Histogram(
            "kvpush_router_stage_seconds",
            "The time that served requests spent in each stage.",
            ["stage", "streamed"],
            buckets=(*SECONDS, 300),
            registry=registry,
        )
        # Finding a series takes longer than counting in it, so those that every request needs are kept at hand.
        self._stage_series, self._result_series = cache(self._stages.labels), cache(self._results.labels)
        self.request_series = cache(requests.labels)
        self._tenant_requests = counter("tenant_requests", "The same as results, by tenant.", "tenant", "result")
        self._tenant_tokens = counter("tenant_tokens", "Tokens of prompts and completions.", "tenant", "kind")
        self._tenant_queued = gauge("tenant_queued_requests", "Requests that wait for their turn.", "tenant")
        self._tenants: set[str] = set()  # that have a label of their own
        for result in Result:
            self._results.labels(result)
        for reason in Reason:
            self.unsplit_counter(reason)  # so that a rate exists before the first fault
        for cause in (*RESUME_CAUSES.values(), FAILED_HANDOFF):
            self._resumed.labels(cause)

    def page(self, tenants: Collection[str] | None) -> bytes:
        """Of the tenants' series, it has only those of these tenants. None stands for all."""
        return generate_latest(self.registry if tenants is None else _WithoutOtherTenants(self.registry, tenants))

    def count_loop_time(self) -> None:
        """Call it on the event loop's thread."""
        before, self._loop_seconds = self._loop_seconds, time.thread_time()
        self._loop_busy.inc(self._loop_seconds - before)

    def count_generation(self, tenant: str, result: Result, prompt_tokens: int, answer_tokens: int) -> None:
        self._result_series(result).inc()
        if tenant:
            self._tenant_requests.labels(label := self._label_of(tenant), result).inc()
            self._tenant_tokens.labels(label, "prompt").inc(prompt_tokens)
            self._tenant_tokens.labels(label, "completion").inc(answer_tokens)

    def count_cache_use(self, tokens: Sequence[int]) -> None:
        for series, count in zip(self._cache_use, tokens, strict=True):
            if count:
                series.inc(count)

    def time_stages(self, stages: Mapping[Any, float], is_streamed: bool) -> None:
        for stage, seconds in stages.items():
            self._stage_series(stage, "true" if is_streamed else "false").observe(seconds)

    def show_tenants(self, with_keys: Collection[str], queued: Mapping[str, int]) -> None:
        """Sets the gauge of each tenant's queue, and drops the series of those that have lost their keys."""
        for tenant in [each for each in self._tenants if each not in with_keys]:
            self._tenants.remove(tenant)
            for family in (self._tenant_requests, self._tenant_tokens):
                family.remove_by_labels({"tenant": tenant})
        self._tenant_queued.clear()
        for tenant in self._tenants | queued.keys() - {""}:
            self._tenant_queued.labels(self._label_of(tenant)).inc(queued.get(tenant, 0))

    def _label_of(self, tenant: str) -> str:
        if len(self._tenants) < MOST_TENANT_LABELS:
            self._tenants.add(tenant)
        return tenant if tenant in self._tenants else OTHER_TENANTS

    def count_resume(self, failure: Failure, seconds: float) -> None:
        cause = FAILED_HANDOFF
        if isinstance(failure, EndpointFailed):
            cause = RESUME_CAUSES.get(failure.trouble, RESUME_CAUSES[Trouble.LOST])
        self._resumed.labels(cause).inc()
        self._resume_gap.observe(seconds)

    def unsplit_counter(self, reason: Reason) -> Counter:
        return (self.fallbacks if reason.is_fallback else self.unsplit).labels(reason)

    def count_handoff(self, pair: Pair, outcome: str) -> None:
        self._handoffs.labels(*self._names(pair), outcome).inc()

    def count_probe(self, pair: Pair, outcome: str) -> None:
        self._probes.labels(*self._names(pair), outcome).inc()

    def count_slow_push(self, pair: Pair) -> None:
        self._slow_pushes.labels(*self._names(pair)).inc()

    def time_transfer(self, pair: Pair, kind: str, tokens: int, seconds: float) -> None:
        self._seconds.labels(*self._names(pair), kind).observe(seconds)
        self._tokens.labels(*self._names(pair), kind).inc(tokens)

    def keep_pairs_of(self, endpoints: set[str]) -> None:
        """Drops the series of every pair that has an endpoint outside this set."""
        for prefill, decode in [pair for pair in self._pairs if not endpoints.issuperset(pair)]:
            self._pairs.remove((prefill, decode))
            for family in (self._handoffs, self._probes, self._slow_pushes, self._seconds, self._tokens):
                family.remove_by_labels({"prefill": prefill, "decode": decode})

    def _names(self, pair: Pair) -> tuple[str, str]:
        self._pairs.add(both := (pair.prefill.name, pair.decode.name))
        return both
