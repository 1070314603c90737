"""The router's memory and patience are bounded, whatever its clients send or fail to read."""

import asyncio
import gzip
import io
import json
import os
import signal
import zlib
from unittest.mock import patch

import pytest
from aiohttp import ClientPayloadError, web
from hypothesis import given
from hypothesis import strategies as st

from kvpush_connector import journal
from kvpush_connector.journal import mark
from kvpush_router import settings
from kvpush_router.budget import Budget, Lease
from kvpush_router.codecs import json_size
from kvpush_router.errors import Overloaded
from kvpush_router.http.limits.loop_budget import LoopBudget
from tests.support.scripted_engines import event, open_stream

MIB = 2**20


async def post(rig, data, **headers):
    async with rig.http.post("/v1/completions", data=io.BytesIO(data), headers=headers) as response:
        return response.status, await response.read()


async def connect(rig, body, promised_bytes=None, version=b"1.1"):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.router.settings.port)
    size = promised_bytes or len(body)
    writer.write(b"POST /v1/completions HTTP/%b\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (version, size))
    writer.write(body)
    rig.at_end(lambda: reader and writer.transport.abort())  # which also keeps the connection open until then
    return reader, writer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b'{"prompt":[' + b'"",' * settings.MAX_JSON_VALUES + b"1]}", "4,000,000 values"),
        (lambda: b"{" + b'"":0,' * settings.MAX_JSON_FIELDS + b'"":0}', "250,000 fields"),
        (lambda: b'{"' + b"a" * settings.MAX_FIELD_NAME_BYTES + b'":0}', "bytes of field names"),
        (lambda: b" " * (settings.MAX_BODY_BYTES + 1), "larger than 64 MiB"),
    ],
)
async def test_a_small_gzip_that_opens_beyond_a_limit_is_refused_by_name(rig, make, message):
    await rig.start()
    status, answer = await post(rig, gzip.compress(make(), 1), **{"Content-Encoding": "gzip"})
    assert (status, message in answer.decode(), rig.decode[0].seen) == (413, True, [])
    assert rig.router.budget.used == 0


BODY = json.dumps({"prompt": "a" * MIB}).encode()


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        ("gzip", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), 200),
        ("deflate", zlib.compress(BODY), 200),
        ("deflate", zlib.compress(BODY, wbits=-15), 200),
        ("UTF-8", BODY, 200),
        ("gzip", gzip.compress(BODY)[:-9], 400),
        ("gzip", BODY, 400),
        ("zstd", BODY, 415),
    ],
    ids=range(7),
)
async def test_content_encodings(rig, encoding, data, status):
    await rig.start(0, 1)
    assert (await post(rig, data, **{"Content-Encoding": encoding}))[0] == status
    assert [seen.body for seen in rig.decode[0].seen] == [json.loads(BODY)] * (status == 200)


async def test_large_bodies_reach_both_legs_whole_and_a_dead_parser_is_replaced(rig):
    await rig.start()
    fields = {"prompt": 'é\\"' * MIB, "max_tokens": 5, "z": list(range(20_000))}
    for _ in range(2):
        assert (await post(rig, json.dumps(fields | {"kv_transfer_params": {"a": 1}}).encode()))[0] == 200
        assert fields.items() <= rig.decode[0].seen[-1].body.items()
        assert (rig.prefill[0].seen[-1].body["max_tokens"], "a" in rig.decode[0].seen[-1].transfer) == (1, False)
        parser = rig.router._parser._process
        os.kill(parser.pid, signal.SIGKILL)
        await parser.wait()


async def test_large_bodies_wait_for_the_budget_and_small_ones_pass_them(rig):
    await rig.start(0, 1, body_memory_mib=8)
    decode, go_on = rig.decode[0], asyncio.Event()

    async def hold_large_ones(request, seen):
        if len(seen.raw) > MIB:
            await go_on.wait()
        return await decode.answer(request, seen)

    decode.alone = hold_large_ones
    large = json.dumps({"prompt": "a" * 2 * MIB}).encode()
    asking = [asyncio.create_task(post(rig, large)) for _ in range(5)]
    await rig.until(lambda: decode.seen and rig.router.budget._waiting.total() + len(decode.seen) == 5)
    assert (await rig.ask()).status == 200
    assert len(decode.seen) <= 4
    go_on.set()
    assert {status for status, _ in await asyncio.gather(*asking)} == {200}


async def test_the_budget_takes_back_the_largest_optional_lease_first_and_only_if_that_is_enough():
    budget, taken = Budget(800), []
    for size in (100, 300, 200):
        lease = Lease(budget)
        assert lease.try_grow(size)
        lease.make_optional(lambda size=size: taken.append(size))
    assert (Lease(budget).try_grow(801), taken) == (False, [])
    assert (Lease(budget).try_grow(400), taken) == (True, [300])
    with pytest.raises(Overloaded):
        await Lease(budget).reserve(201, most_seconds=0)  # which would leave small requests and streams too little


async def test_an_upload_that_stalls_gets_408(rig):
    await rig.start(client_stall_seconds=0.1)
    reader, _ = await connect(rig, b'{"prompt": "' + b"a" * 2 * MIB, promised_bytes=60 * MIB)
    assert b"408" in await reader.readline()
    assert (rig.metric("stalled_clients_total", phase="upload"), rig.router.budget.used) == (1, 0)


@pytest.mark.parametrize("is_first_request", [True, False])
async def test_headers_that_never_end_are_counted_apart_from_the_budget_until_their_connection_is_closed(
    rig, is_first_request
):
    await rig.start(client_stall_seconds=0.3)
    (idle, _), (stalled, writer) = [await connect(rig, b'{"prompt": "a"}') for _ in range(2)]
    for reader in (idle, stalled):
        await reader.readuntil(b"}}")
    if is_first_request:
        stalled, writer = await asyncio.open_connection("127.0.0.1", rig.router.settings.port)
    writer.write(b"POST /v1/completions HTTP/1.1" + (b"\r\nA: " + b"a" * 10_000) * 100)
    unclaimed = rig.router.connections.unclaimed
    await rig.until(lambda: unclaimed.used > MIB)
    assert rig.router.budget.used == 0
    assert (await stalled.read(), idle.at_eof(), unclaimed.used < MIB) == (b"", False, True)
    writer.close()


async def test_work_that_keeps_coming_goes_behind_what_is_waiting():
    budget, done = LoopBudget(), []

    async def work(name, pieces):
        for _ in range(pieces):
            await budget.run(lambda: (budget.charge(1), done.append(name)))

    await asyncio.gather(work("long", 5), work("short", 1))
    assert done.index("short") <= 2


async def assert_the_reader_is_cut_off_and_leaves_nothing(rig):
    await rig.until(lambda: rig.metric("stalled_clients_total", phase="read"))
    await rig.until_idle()
    assert (rig.router.budget.used, rig.metric("requests_total", status="499")) == (0, 1)


@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_client_that_stops_reading_is_cut_off_and_frees_its_engine(rig, is_stream):
    await rig.start(0, 1, client_stall_seconds=0.1)

    async def endless(request, seen):
        response = await open_stream(request) if is_stream else web.StreamResponse()
        await response.prepare(request)
        for _ in range(2**12):
            await response.write(event(text="x" * 2**16))
        return response

    rig.decode[0].alone = endless
    await connect(rig, b'{"prompt": "a"}')
    await assert_the_reader_is_cut_off_and_leaves_nothing(rig)


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
async def test_steps_that_come_one_at_a_time_are_framed_as_the_clients_http_needs(rig, version):
    await rig.start(0, 1, identity={"keeps_journals": True})
    taken = asyncio.Queue()

    async def in_step(request, seen):
        response = await open_stream(request)
        for n in range(3):
            await response.write(mark(journal.OPEN) * (n == 0) + event(n=n) + mark(journal.STEP, b"[[1],1]"))
            await taken.get()
        await response.write(mark(journal.END))
        return response

    rig.decode[0].alone = in_step
    reader, _ = await connect(rig, b'{"prompt": "a", "stream": true}', version=version)
    await reader.readuntil(b"\r\n\r\n")
    for each in (event(n=n) for n in range(3)):
        expected = each if version == b"1.0" else b"%x\r\n%b\r\n" % (len(each), each)
        assert await reader.readexactly(len(expected)) == expected
        taken.put_nowait(None)


async def test_a_client_that_stops_reading_whole_steps_is_cut_off_too(rig):
    await rig.start(0, 1, client_stall_seconds=0.1, identity={"keeps_journals": True})

    async def endless(request, seen):
        response = await open_stream(request)
        await response.write(mark(journal.OPEN))
        for _ in range(2**14):
            await response.write(event(text="x" * 2**13) + mark(journal.STEP, b"[[1],1]"))
            await asyncio.sleep(0)  # so that the router reads each step by itself
        return response

    rig.decode[0].alone = endless
    await connect(rig, b'{"prompt": "a", "stream": true}')
    await assert_the_reader_is_cut_off_and_leaves_nothing(rig)


@pytest.mark.parametrize("mib", [1, 20])
async def test_a_large_whole_answer_arrives_whole(rig, mib):
    await rig.start(0, 1)
    answer = os.urandom(mib * MIB)

    async def large(request, seen):
        return web.Response(body=answer)

    rig.decode[0].alone = large
    assert (await rig.ask()).content_bytes == answer


async def test_a_drain_finishes_an_upload_and_at_its_timeout_ends_the_rest_with_errors(rig):
    await rig.start(0, 1, drain_seconds=0.5)
    decode = rig.decode[0]

    async def script(request, seen):
        if seen.body.get("stream"):
            await (await open_stream(request)).write(event(text="first"))
        return await (decode.answer(request, seen) if seen.body["prompt"] == "late" else asyncio.Event().wait())

    decode.alone = script
    stream, whole = (asyncio.create_task(rig.ask(stream=is_streamed)) for is_streamed in (True, False))
    reader, writer = await connect(rig, b'{"prompt": ', promised_bytes=18)
    await rig.until(lambda: rig.metric("active_requests") == 3 and rig.metric("first_byte_seconds_count"))
    stopping = asyncio.create_task(rig.stop_router())
    await rig.until(lambda: rig.router.drain.has_begun)
    writer.write(b'"late"}')
    assert b"200" in await reader.readline()
    await stopping
    assert (await whole).status == 503
    first, last, _ = (await stream).content_bytes.split(b"\n\n")
    assert (b"first" in first, b"shutting down" in last) == (True, True)


JSON = st.recursive(
    st.text('[]{},:"\\a'),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(st.text(':"\\'), inner, min_size=1),
)


def walk(value, depth=0):
    """Yields the depth and the names of each array and object, with its length."""
    if not isinstance(value, str):
        yield depth + 1, list(value) if isinstance(value, dict) else [], len(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from walk(item, depth + 1)


@given(st.lists(JSON, min_size=1, max_size=3), st.integers(1, 9))
def test_json_is_measured_exactly_wherever_a_window_ends(value, window):
    with patch.object(json_size, "WINDOW_BYTES", window):
        size = json_size.measure(json.dumps(value, separators=(",", ":")).encode())
    depths, names, lengths = zip(*walk(value), strict=True)
    name_bytes = sum(len(json.dumps(name)) + 1 for each in names for name in each)
    assert size == json_size.JsonSize(max(depths), sum(lengths), sum(map(len, names)), name_bytes, len(value))


async def test_a_large_whole_answer_that_breaks_off_counts_as_failed(rig):
    async def breaks_off(request, seen):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(bytes(20 * MIB))
        request.transport.close()
        return response

    await rig.start(0, 1)
    rig.decode[0].alone = breaks_off
    with pytest.raises(ClientPayloadError):
        await rig.ask()
    await rig.until(lambda: rig.metric("requests_total"))
    assert rig.router.scheduler.demand.report(0).failed_requests == 1
