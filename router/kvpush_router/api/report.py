"""Says how a request was served, and where its time went: to the client, the log, the metrics and its trace."""

import logging
import time

from kvpush_router.api.tracing import RequestTrace
from kvpush_router.execution.attempt import Attempt, Context
from kvpush_router.execution.record import Record, Tokens
from kvpush_router.execution.timeline import Stage
from kvpush_router.metrics import Result
from kvpush_router.scheduling.placement import served_as
from kvpush_router.settings import Settings

log = logging.getLogger(__name__)

CLIENT_LEFT = 499


def served_headers(attempt: Attempt) -> dict[str, str]:
    how = {"X-KVPush-Served": served_as(attempt.unsplit_reason, attempt.prefill)}
    if attempt.prefill and not attempt.unsplit_reason:
        how["X-KVPush-Prefill"] = attempt.prefill.engine
    endpoint = attempt.endpoint
    if str(endpoint.name) != endpoint.engine:
        how["X-KVPush-Endpoint"] = endpoint.name
    return how | {"X-KVPush-Engine": endpoint.engine}


def server_timing(record: Record, is_whole: bool) -> dict[str, str]:
    """A stream's headers go out with its first token, when the later stages are not known yet."""
    stages = record.updated_timeline().stages(time.monotonic())
    if not is_whole:
        del stages[Stage.DECODE], stages[Stage.TRANSFER]
    shown = (stage for stage in stages if stage not in (Stage.CLIENT, Stage.RETRY) or stages[stage] >= 0.001)
    return {"Server-Timing": ", ".join(f"{stage};dur={1e3 * stages[stage]:.1f}" for stage in shown)}


def report_request(record: Record, route: str, status: int, context: Context, trace: RequestTrace | None) -> None:
    now, timeline, tokens = time.monotonic(), record.updated_timeline(), record.tokens()
    stages, first_token_seconds = timeline.stages(now), timeline.first_token_seconds(now)
    if record.generates:
        result = _result(record, status, first_token_seconds, now, tokens, context.settings)
        context.metrics.count_generation(record.tenant, result, tokens.prompt, tokens.answer)
        if status < 400:
            context.metrics.time_stages(stages, timeline.is_streamed)
        if tokens.answer > 1 and stages[Stage.DECODE] and not tokens.are_estimated:
            context.token_seconds.add(stages[Stage.DECODE], tokens.answer - 1, now)
    if not (trace or log.isEnabledFor(logging.INFO)):
        return
    fields: dict[str, str | int | float | None] = {
        "request_id": record.client_id,
        "tenant": record.tenant or None,
        "route": route,
        "status": status,
        "error": record.refusal,
        **_engines(record),
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.answer,
        "tokens_estimated": tokens.are_estimated or None,
        "slowest": max(stages, key=stages.__getitem__).value,
        **{f"{stage}_ms": round(1e3 * seconds, 1) for stage, seconds in stages.items()},
        "first_token_ms": first_token_seconds and round(1e3 * first_token_seconds, 1),
        "total_ms": round(1e3 * (now - timeline.began_at), 1),
        "trace_id": trace.id if trace else None,
    }
    known = {name: value for name, value in fields.items() if value is not None}
    log.info("request", extra=known)
    if trace:
        trace.end(timeline.spans(now), known, has_failed=status >= 500 or bool(record.refusal and status < 400))


def _engines(record: Record) -> dict[str, str | None]:
    if (opener := record.opener) is None:
        return {}
    last, is_split = record.attempts[-1], record.timeline.is_split
    return {
        "served": served_as(opener.unsplit_reason, opener.prefill),
        "prefill": opener.prefill.name if opener.prefill and is_split else None,
        "engine": opener.endpoint.name,
        "resumed_on": None if last is opener else last.endpoint.name,
        "engine_request_id": " ".join(attempt.id for attempt in record.attempts),
    }


def _result(
    record: Record, status: int, first_token_seconds: float | None, now: float, tokens: Tokens, aims: Settings
) -> Result:
    if status in (429, CLIENT_LEFT):
        return Result.SHED if status == 429 else Result.LEFT
    if status >= 400 or record.refusal or record.has_error_event or first_token_seconds is None:
        return Result.ERROR
    token_seconds = (now - record.timeline.began_at - first_token_seconds) / max(1, tokens.answer - 1)
    objectives = (first_token_seconds, aims.ttft_seconds), (token_seconds, aims.tpot_seconds)
    return Result.LATE if any(most and taken > most for taken, most in objectives) else Result.GOOD
