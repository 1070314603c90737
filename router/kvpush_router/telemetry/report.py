"""Says how a request was served, and where its time went: to the client, the log, the metrics and its trace."""

import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from kvpush_router.scheduling.load_estimate import Ratio
from kvpush_router.settings import Settings
from kvpush_router.telemetry.canary import CanaryMeter
from kvpush_router.telemetry.metrics import Metrics, Result
from kvpush_router.telemetry.record import CLIENT_LEFT, Record, Served
from kvpush_router.telemetry.timeline import Stage

log = logging.getLogger(__name__)


def served_headers(served: Served) -> dict[str, str]:
    how, endpoint = {"X-KVPush-Served": served.how}, served.endpoint
    if served.prefill:
        how["X-KVPush-Prefill"] = served.prefill.engine
    if str(endpoint.name) != endpoint.engine:
        how["X-KVPush-Endpoint"] = endpoint.name
    return how | {"X-KVPush-Engine": endpoint.engine}


def server_timing(record: Record, is_whole: bool) -> dict[str, str]:
    """A stream's headers go out with its first token, when the later stages are not known yet."""
    stages = record.timeline.stages(time.monotonic())
    if not is_whole:
        del stages[Stage.DECODE], stages[Stage.TRANSFER]
    shown = (stage for stage in stages if stage not in (Stage.CLIENT, Stage.RETRY) or stages[stage] >= 0.001)
    return {"Server-Timing": ", ".join(f"{stage};dur={1e3 * stages[stage]:.1f}" for stage in shown)}


@dataclass(frozen=True)
class Reporter:
    settings: Settings
    metrics: Metrics
    count_ended: Callable[[str], None]  # takes how a request ended, for the resource's status
    count_cache_use: Callable[[int, int, int], None]  # likewise
    canary: CanaryMeter
    token_seconds: Ratio = field(default_factory=lambda: Ratio(0.03, 10))  # the pace of the latest answers

    @cached_property
    def _hash_key(self) -> bytes:
        return key.derive("log") if (key := self.settings.internal_key) else b""

    def report(self, record: Record) -> None:
        """Call it once, when the request has ended."""
        timeline, status = record.timeline, record.status
        stages = timeline.stages(timeline.ended_at)
        first_token_seconds = timeline.first_token_seconds(timeline.ended_at)
        if record.generates:
            self._count(record, stages, first_token_seconds)
        if record.trace or log.isEnabledFor(logging.INFO):
            fields = _fields(record, stages, first_token_seconds)
            log.info("request", extra=fields | _origin_fields(record, self._hash_key))
            if record.trace:
                has_failed = status >= 500 or bool(record.refusal and status < 400)
                record.trace.end(timeline.spans(timeline.ended_at), fields, has_failed)

    def _count(self, record: Record, stages: dict[Stage, float], first_token_seconds: float | None) -> None:
        result, tokens = _result(record, first_token_seconds, self.settings), record.tokens
        self.metrics.count_generation(record.tenant, result, tokens.prompt, tokens.answer)
        if use := record.cache_use:
            self.metrics.count_cache_use(use)
            self.count_cache_use(*use)
        is_invalid = result is Result.ERROR and 400 <= record.status < 500
        is_clients_doing = is_invalid or result in (Result.LEFT, Result.OVER_QUOTA)
        if not is_clients_doing:
            self.count_ended("failed" if result is Result.ERROR else result)
        if record.side and result is not Result.SHED and record.status != CLIENT_LEFT:
            self.canary.count(record, record.side, None if result is Result.ERROR else first_token_seconds)
        if record.status < 400:
            self.metrics.time_stages(stages, record.timeline.is_streamed)
        if tokens.answer > 1 and stages[Stage.DECODE] and not tokens.are_estimated:
            self.token_seconds.add(stages[Stage.DECODE], tokens.answer - 1, record.timeline.ended_at)


def _fields(record: Record, stages: dict[Stage, float], first_token_seconds: float | None) -> dict[str, str | float]:
    served, timeline = record.served, record.timeline
    fields: dict[str, str | float | None] = {
        "request_id": record.client_id,
        "tenant": record.tenant or None,
        "route": record.route,
        "status": record.status,
        "error": record.refusal,
        "served": served.how if served else None,
        "prefill": served.prefill.name if served and served.prefill else None,
        "engine": served.endpoint.name if served else None,
        "resumed_on": record.resumed_on.name if record.resumed_on else None,
        "engine_request_id": " ".join(record.attempt_ids) or None,
        "prompt_tokens": record.tokens.prompt,
        "completion_tokens": record.tokens.answer,
        "tokens_estimated": record.tokens.are_estimated or None,
        **{f"{how}_tokens": count for how, count in (record.cache_use._asdict() if record.cache_use else {}).items()},
        "slowest": max(stages, key=stages.__getitem__).value,
        **{f"{stage}_ms": round(1e3 * seconds, 1) for stage, seconds in stages.items()},
        "first_token_ms": first_token_seconds and round(1e3 * first_token_seconds, 1),
        "total_ms": round(1e3 * (timeline.ended_at - timeline.began_at), 1),
        "trace_id": record.trace.id if record.trace else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _origin_fields(record: Record, key: bytes) -> dict[str, str | float]:
    """The hashes are keyed, so that a reader of the log cannot test a guess at a prompt."""
    if not (origin := record.origin):
        return {}
    hashes = {"conversation": origin.conversation, "prefix": origin.prefix}
    return {"repeated_tokens": round(origin.repeated_share * record.tokens.prompt)} | {
        name: hashlib.blake2s(value.to_bytes(8), digest_size=6, key=key).hexdigest()
        for name, value in hashes.items()
        if value is not None
    }


def _result(record: Record, first_token_seconds: float | None, aims: Settings) -> Result:
    status, timeline, now = record.status, record.timeline, record.timeline.ended_at
    if status == 429:
        return Result.OVER_QUOTA if record.is_over_quota else Result.SHED
    if status == CLIENT_LEFT:
        # In an overload every client may give up. A whole answer that an engine has begun shows no first token.
        waited = first_token_seconds or (now if timeline.is_streamed else timeline.placed_at or now) - timeline.began_at
        return Result.LATE if aims.ttft_seconds and waited > aims.ttft_seconds else Result.LEFT
    if status >= 400 or record.refusal or record.has_error_event or first_token_seconds is None:
        return Result.ERROR
    token_seconds = (now - timeline.began_at - first_token_seconds) / max(1, record.tokens.answer - 1)
    objectives = (first_token_seconds, aims.ttft_seconds), (token_seconds, aims.tpot_seconds)
    return Result.LATE if any(most and taken > most for taken, most in objectives) else Result.GOOD
