"""Exports a span for each request, with one below it for each stage. The engines' own spans go below it too.

OpenTelemetry's SDK is slow to import, so it is loaded only once an endpoint is set, and off the event loop.
"""

import asyncio
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvpush_connector.contract import HttpOptions
from kvpush_router.supervisor import Supervisor
from kvpush_router.telemetry.timeline import Span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

LAST_EXPORT_SECONDS = 5
_propagator = TraceContextTextMapPropagator()


class RequestTrace:
    def __init__(self, tracer: trace.Tracer, name: str, client_headers: Mapping[str, str]) -> None:
        self._tracer, self._wall_clock_ahead = tracer, time.time() - time.monotonic()
        self._span = tracer.start_span(name, _propagator.extract(client_headers), trace.SpanKind.SERVER)
        self._context = trace.set_span_in_context(self._span)
        self.id = trace.format_trace_id(self._span.get_span_context().trace_id)
        self.headers: dict[str, str] = {}  # for the engines
        _propagator.inject(self.headers, self._context)

    def end(self, stages: list[Span], attributes: Mapping[str, str | int | float], has_failed: bool) -> None:
        if self._span.is_recording():
            for stage, *moments in stages:
                start, end = (round(1e9 * (each + self._wall_clock_ahead)) for each in moments)
                self._tracer.start_span(stage, self._context, start_time=start).end(end)
            self._span.set_attributes({f"kvpush.{name}": value for name, value in attributes.items()})
            if has_failed:
                self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracing:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._changing = supervisor, asyncio.Lock()
        self._wanted: tuple[str, str] | None = None
        self._provider: TracerProvider | None = None
        self._tracer: trace.Tracer | None = None

    def begin(self, name: str, client_headers: Mapping[str, str]) -> RequestTrace | None:
        return RequestTrace(self._tracer, name, client_headers) if self._tracer else None

    def follow(self, options: HttpOptions) -> None:
        own = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        wanted = (options.traces_endpoint, own or options.traces_protocol) if options.traces_endpoint else None
        if wanted != self._wanted:
            self._wanted = wanted
            self._supervisor.start("tracing", self._export_to(wanted))

    async def close(self) -> None:
        await self._export_to(None)

    async def _export_to(self, wanted: tuple[str, str] | None) -> None:
        async with self._changing:
            old, self._provider = self._provider, await asyncio.to_thread(_provider_for, *wanted) if wanted else None
            self._tracer = self._provider.get_tracer("kvpush") if self._provider else None
            if old:
                await asyncio.to_thread(old.shutdown)


def _provider_for(endpoint: str, protocol: str) -> "TracerProvider":
    """As in vLLM, gRPC is without TLS unless the endpoint starts with https."""
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = (
        GrpcExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=LAST_EXPORT_SECONDS)
        if protocol == "grpc"
        else HttpExporter(endpoint, timeout=LAST_EXPORT_SECONDS)
    )
    resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME", "kvpush-router")})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
