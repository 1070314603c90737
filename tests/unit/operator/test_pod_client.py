import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kvpush_operator.observe import pod_client
from kvpush_operator.observe.pod_client import Allowance, pod_session, read_page


async def read_from(handler, *limits):
    async with RawTestServer(handler) as server, pod_session() as session:
        return await read_page(session, str(server.make_url("/")), *limits)


@pytest.mark.parametrize(("piece", "pause"), [(b"x" * 2**16, 0), (b"x", 0.01)], ids=["too large", "too slow"])
async def test_a_page_that_never_ends_is_given_up(piece, pause, monkeypatch):
    monkeypatch.setattr(pod_client, "TOTAL_SECONDS", 0.2 if pause else 600)

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(piece)
            await asyncio.sleep(pause)

    assert await read_from(endless, 2**20) is None


async def test_pages_share_an_allowance():
    async def small(request):
        return web.Response(body=b"page")

    shared = Allowance(6)
    assert [await read_from(small, 100, shared) for _ in range(2)] == [b"page", None]
