"""A leader that loses its Lease cancels its loops, at the very moment when their fenced writes run out of time."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import ApiClient, Configuration

from kvpush_common import kinds
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.observe import pod_client
from kvpush_operator.observe.cache import Key
from kvpush_operator.runtime.work_queue import WorkQueue

SECONDS = 0.2


@asynccontextmanager
async def write_to_the_api_server(url):
    async with ApiClient(Configuration(host=url)) as client:
        yield Kube(client, "default").fenced(lambda: SECONDS).create(kinds.POD, {"metadata": {}})


@asynccontextmanager
async def read_from_a_pod(url):
    async with pod_client.pod_session() as session:
        yield pod_client.read_page(session, url, 100)


@pytest.mark.parametrize("call", [write_to_the_api_server, read_from_a_pod])
async def test_a_cancellation_is_not_mistaken_for_the_timeout_that_comes_with_it(call, monkeypatch):
    monkeypatch.setattr(pod_client, "TOTAL_SECONDS", SECONDS)
    loop = asyncio.get_running_loop()

    async def never_answer(request):
        loop.call_later(SECONDS, task.cancel)
        time.sleep(SECONDS)  # noqa: ASYNC251 - a busy loop, after which both are due in the same turn
        await asyncio.Future()

    async with RawTestServer(never_answer) as server, call(str(server.make_url(""))) as coroutine:
        task = asyncio.create_task(coroutine)
        await asyncio.wait([task])
    assert task.cancelled()


async def test_a_worker_ends_though_an_error_takes_the_place_of_its_cancellation():
    async def fail():
        worker.cancel()
        raise KubeError(500, "the node was not read")

    async def handle(key):
        await asyncio.gather(fail())

    queue = WorkQueue()
    queue.add(Key("default", "qwen"))
    worker = asyncio.create_task(queue.work(handle))
    await asyncio.wait([worker], timeout=5)
    assert (worker.cancelled(), queue.outcomes["error"]) == (True, 0)


async def test_a_delete_that_the_fence_stops_does_not_pass_for_done():
    async with ApiClient(Configuration(host="http://127.0.0.1:1")) as client:
        with pytest.raises(KubeError, match="no longer the leader"):
            await Kube(client, "default").fenced(lambda: 0).delete(kinds.POD, "default", "qwen-0", "uid")
