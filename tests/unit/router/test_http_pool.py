"""The router's HTTP client, against a server whose every byte the test writes."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from kvpush_router.request import http_pool
from kvpush_router.request.http_exchange import UNREAD_BYTES, ConnectionFailed
from kvpush_router.request.http_pool import HttpPool

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
async def wire():
    pool, accepted, writers = HttpPool(), asyncio.Queue(), []

    def accept(reader, writer):
        writers.append(writer)
        accepted.put_nowait((reader, writer))

    def send(body=(b"{}",), headers=None):
        return pool.send(url, "POST", "/v1/x?a=%20", headers or {}, list(body))

    async def begin(**request):
        exchange = send(**request)
        reader, writer = await accepted.get()
        return exchange, reader, writer, await reader.readuntil(b"\r\n\r\n")

    server = await asyncio.start_server(accept, "127.0.0.1")
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield SimpleNamespace(pool=pool, url=url, send=send, begin=begin, writers=writers)
    server.close()
    for writer in writers:
        writer.transport.abort()
    pool._close_idle_since(float("inf"))
    await asyncio.sleep(0)


async def body_of(exchange):
    await exchange.wait_for_headers()
    body = b""
    while chunk := await exchange.read():
        body += chunk
    return body


async def test_a_request_goes_out_whole_and_its_connection_is_used_again(wire):
    pieces = [b"a" * 3_000_000, b"b" * 10, b"c" * 3_000_000]
    exchange, reader, writer, head = await wire.begin(body=pieces, headers={"X-Session-ID": "é"})
    host = wire.url.removeprefix("http://")
    assert head.decode().splitlines() == [
        *("POST /v1/x?a=%20 HTTP/1.1", f"Host: {host}", "X-Session-ID: é", "Content-Length: 6000010", "")
    ]
    assert await reader.readexactly(6_000_010) == b"".join(pieces)
    writer.write(OK)
    assert await body_of(exchange) == b"ok"
    second = wire.send()
    await reader.readuntil(b"{}")
    writer.write(OK)
    assert (await body_of(second), len(wire.writers)) == (b"ok", 1)


@pytest.mark.parametrize(
    "response",
    [OK, CHUNKED + b"1\r\no\r\n1\r\nk\r\n0\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\nok", b"HTTP/1.1 103 Hints\r\n\r\n" + OK],
    ids=["sized", "chunked", "until-closed", "after-a-hint"],
)
async def test_each_kind_of_body_is_read(wire, response):
    exchange, reader, writer, _ = await wire.begin()
    await reader.readexactly(2)
    writer.write(response)
    writer.close()
    assert (await body_of(exchange), exchange.status) == (b"ok", 200)


@pytest.mark.parametrize(
    ("response", "why"),
    [
        (b"", "closed"),
        (OK[:-1], "closed"),
        (CHUNKED + b"2\r\nok\r\n", "closed"),
        (b"SSH-2.0\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 100_000, "too long"),
    ],
    ids=["nothing", "short", "no-last-chunk", "not-http", "endless-header"],
)
async def test_a_response_that_is_cut_short_or_malformed_is_an_error(wire, response, why):
    exchange, reader, writer, _ = await wire.begin()
    await reader.readexactly(2)
    writer.write(response)
    writer.close()
    with pytest.raises(ConnectionFailed, match=why):
        await body_of(exchange)


async def test_an_answer_that_comes_before_the_request_is_sent_is_kept_but_its_connection_is_not(wire):
    exchange, _, writer, _ = await wire.begin(body=[b"a" * 1_000_000] * 60)
    writer.write(OK)
    assert await body_of(exchange) == b"ok"
    assert not exchange.unsent
    await wire.begin()
    assert len(wire.writers) == 2


@pytest.mark.parametrize("spoil", ["age", "close", "stray bytes"])
async def test_an_idle_connection_that_may_not_work_is_not_used(wire, monkeypatch, spoil):
    exchange, reader, writer, _ = await wire.begin()
    writer.write(OK)
    await body_of(exchange)
    if spoil == "age":
        monkeypatch.setattr(http_pool, "IDLE_SECONDS", 0)
    else:
        writer.write_eof() if spoil == "close" else writer.write(OK)
        await reader.read()  # until the router has closed its end
    await wire.begin()
    assert len(wire.writers) == 2


async def test_a_response_that_nobody_reads_stays_with_the_engine(wire):
    exchange, _, writer, _ = await wire.begin()
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 20000000\r\n\r\n" + b"x" * 20_000_000)
    await exchange.wait_for_headers()
    for _ in range(200):
        await asyncio.sleep(0)
    first = await exchange.read()
    assert len(first) < 8 * UNREAD_BYTES
    assert len(first + await body_of(exchange)) == 20_000_000


async def test_closing_hangs_up_and_ends_a_waiting_read(wire):
    exchange, reader, _, _ = await wire.begin()
    await reader.readexactly(2)
    asyncio.get_running_loop().call_soon(exchange.close)
    with pytest.raises(ConnectionFailed, match="hung up"):
        await body_of(exchange)
    assert await reader.read() == b""


async def test_a_refused_connection_says_so(wire):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        exchange = wire.pool.send(f"http://127.0.0.1:{bound.getsockname()[1]}", "GET", "/", {}, [])
        with pytest.raises(ConnectionFailed) as failure:
            await exchange.wait_for_headers()
    assert failure.value.is_refused


async def test_a_header_cannot_start_another(wire):
    with pytest.raises(ValueError, match="control character"):
        wire.send(headers={"X-Session-ID": "a\r\nX-KVPush-Watch: 1"})
