"""A relay on bare sockets, with httptools as its parser.

httptools only parses. So this writes its own headers and chunk frames, and keeps its own pool. It has none of what a
router would have to add: back-pressure, limits, timeouts, or any care for a connection that closes.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import cast

import httptools
import uvloop
from yarl import URL

from kvpush_lab.bench.relays import ROUTE, collect_garbage_as_the_router_does, prefill_body

REQUEST = b"POST %s HTTP/1.1\r\nHost: engine\r\nContent-Type: application/json\r\nContent-Length: %%d\r\n\r\n" % (
    ROUTE.encode()
)
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
HEALTHY = b'HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n"ok"'


class Connection(asyncio.Protocol):
    parser: httptools.HttpRequestParser | httptools.HttpResponseParser

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)


class ToEngine(Connection):
    on_chunk: Callable[[bytes], None]
    ended: asyncio.Future[None]

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)

    def on_body(self, chunk: bytes) -> None:
        self.on_chunk(chunk)

    def on_message_complete(self) -> None:
        self.ended.set_result(None)


idle: defaultdict[URL, list[ToEngine]] = defaultdict(list)


async def post(url: URL, body: bytes, on_chunk: Callable[[bytes], None]) -> None:
    loop = asyncio.get_running_loop()
    engine = (
        idle[url].pop() if idle[url] else (await loop.create_connection(ToEngine, url.host or "", url.port or 80))[1]
    )
    engine.on_chunk, engine.ended = on_chunk, loop.create_future()
    engine.transport.writelines([REQUEST % len(body), body])
    await engine.ended
    idle[url].append(engine)


class FromClient(Connection):
    def __init__(self, prefill: URL, decode: URL) -> None:
        self.parser, self._prefill, self._decode = httptools.HttpRequestParser(self), prefill, decode
        self._body: list[bytes] = []

    def on_body(self, chunk: bytes) -> None:
        self._body.append(chunk)

    def on_message_complete(self) -> None:
        body, self._body = b"".join(self._body), []
        if body:
            self._relaying = asyncio.create_task(self._relay(body))
        else:
            self.transport.write(HEALTHY)

    async def _relay(self, body: bytes) -> None:
        first_leg = asyncio.create_task(post(self._prefill, prefill_body(body), lambda _: None))
        self.transport.write(STREAM)
        await post(self._decode, body, lambda chunk: self.transport.write(b"%x\r\n%s\r\n" % (len(chunk), chunk)))
        await first_leg
        self.transport.write(b"0\r\n\r\n")


async def serve(port: int, prefill: URL, decode: URL) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: FromClient(prefill, decode), "127.0.0.1", port)
    collect_garbage_as_the_router_does()
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), URL(sys.argv[2]), URL(sys.argv[3])))
