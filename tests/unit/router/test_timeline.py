"""Each request's log line, header and spans say where its time went."""

import asyncio
import logging

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvpush_connector.contract import HttpOptions
from kvpush_connector.receipt import KvWait, Receipt, Steps
from kvpush_router.telemetry.timeline import Stage, Timeline
from tests.support.scripted_engines import hang, status


def split(waited=0, prefill=1, room=0, landed=1.1, running=None, **moments):
    """A request that is read and placed at once, and ends 1 s after decode first runs it."""
    running = running or landed
    on_prefill = Receipt(steps=Steps(waited, prefill))
    on_decode = Receipt(steps=Steps(running, 0), kv_wait=KvWait(room, landed))
    timeline = Timeline(100, 100, 100, 100, 100 + waited + prefill, 101 + running, is_split=True, **moments)
    timeline.prefill_receipt, timeline.answer_receipt = on_prefill, on_decode
    return timeline, 101 + running


@pytest.mark.parametrize(
    ("times", "stage"),
    [
        ({"waited": 9, "landed": 10.1}, Stage.QUEUE),
        ({"prefill": 9, "landed": 9.1}, Stage.PREFILL),
        ({"landed": 10}, Stage.TRANSFER),
        ({"room": 10, "landed": 10.1}, Stage.QUEUE),
        ({"running": 10.1}, Stage.QUEUE),
    ],
    ids=["behind other prompts", "a long prompt", "a slow link", "decode has no blocks", "decode has no slot"],
)
def test_a_wait_inside_an_engine_is_put_down_to_its_cause(times, stage):
    timeline, now = split(**times)
    stages = timeline.stages(now)
    assert (stages[stage], stages[Stage.DECODE]) == pytest.approx((9, 1))


moments, seconds = st.none() | st.floats(1, 50), st.floats(0, 50)
receipts = st.none() | st.builds(
    Receipt,
    steps=st.none() | st.builds(Steps, seconds, seconds),
    kv_wait=st.none() | st.builds(KvWait, seconds, seconds),
)


@given(st.builds(Timeline, st.just(1), *[moments] * 6, st.booleans(), st.booleans(), receipts, receipts), seconds)
def test_the_stages_add_up_to_the_whole_time_whatever_the_engines_say(timeline, paused):
    timeline.pause(Stage.CLIENT, paused)
    stages = timeline.stages(40)
    assert sum(stages.values()) == pytest.approx(39) and min(stages.values()) >= 0


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [record for record in caplog.records if record.getMessage() == "request"]


async def test_a_request_that_never_leaves_the_queue_has_spent_its_time_there(rig, lines):
    await rig.start(identity={"max_requests": 1}, queue_seconds=0.2)
    rig.decode[0].script = hang
    rig.at_end(asyncio.create_task(rig.ask()).cancel)
    await rig.until(lambda: rig.decode[0].seen)
    response = await rig.ask()
    (line,) = lines()
    assert (line.status, line.slowest, line.prompt_tokens) == (429, "queue", 0) and "No engine had room" in line.error
    assert response.headers["Server-Timing"].count("queue;dur=") == rig.metric("results_total", result="shed") == 1


async def test_the_line_leads_from_the_clients_id_to_every_engine_that_had_the_request(rig, lines):
    await rig.start()
    rig.prefill[0].script = status(500)
    await rig.ask(headers={"X-Request-Id": "mine"})
    (line,) = lines()
    seen = rig.prefill[0].seen + rig.decode[0].seen
    assert set(line.engine_request_id.split()) == {each.headers["X-Request-Id"] for each in seen}
    assert {each.headers["X-KVPush-Client-Id"] for each in seen} == {line.request_id} == {"mine"}
    assert (line.served, line.engine) == ("fallback; reason=prefill_error", "decode-0") and line.retry_ms > 0


async def test_spans_go_where_the_engines_send_theirs_between_the_clients_and_the_engines(rig):
    spans, trace_id, clients_span = [], "ab" * 16, "cd" * 8

    async def collect(request):
        exported = ExportTraceServiceRequest.FromString(await request.read()).resource_spans
        spans.extend(span for each in exported for scope in each.scope_spans for span in scope.spans)
        return web.Response()

    async def ask_and_find_parent():
        await rig.ask(prompt="my diary", headers={"traceparent": f"00-{trace_id}-{clients_span}-01"})
        (parent,) = {each.seen[-1].headers["traceparent"].split("-")[2] for each in (*rig.prefill, *rig.decode)}
        return parent

    async with RawTestServer(collect) as collector:
        options = HttpOptions(traces_endpoint=str(collector.make_url("/v1/traces")), traces_protocol="http/protobuf")
        await rig.start(identity={"http": options})
        async with asyncio.timeout(60):
            while (parent := await ask_and_find_parent()) == clients_span:  # the SDK is still loading
                pass
        await rig.stop_router()
    (ours,) = (span for span in spans if span.span_id.hex() == parent)
    assert (ours.name, ours.trace_id.hex(), ours.parent_span_id.hex()) == (
        "POST /v1/completions",
        trace_id,
        clients_span,
    )
    assert {"queue", "prefill", "decode"} <= {span.name for span in spans if span.parent_span_id == ours.span_id}
    assert "diary" not in str(spans)


async def test_a_whole_answer_that_is_left_was_in_decode_and_is_paid_for_by_its_time(rig, lines):
    await rig.start()
    rig.decode[0].script = hang
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(rig.ask(), 1)
    await rig.until(lines)
    (line,) = lines()
    assert (line.status, line.slowest, line.tokens_estimated) == (499, "decode", True) and line.completion_tokens > 5


async def test_what_is_not_valid_http_is_not_quoted_in_the_log(rig, caplog):
    await rig.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.router.settings.port)
    writer.write(b"GET /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer old-secret\nnew-secret\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert "not valid HTTP" in caplog.text and "secret" not in caplog.text
