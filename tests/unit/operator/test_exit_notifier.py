"""Who is told that an engine's container has ended."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from yarl import URL

from kvpush_operator.runtime.cache import Key
from kvpush_operator.runtime.exit_notifier import ExitNotifier
from kvpush_operator.views.pods import Pod


def pod(name):
    metadata = {"name": name, "uid": name, "labels": {"kvpush.io/role": name.partition("-")[0]}}
    status = {"podIP": name, "containerStatuses": [{"name": "vllm", "started": True}]}
    return Pod.parse({"metadata": metadata, "spec": {}, "status": status})


@pytest.mark.parametrize(("ended", "told"), [("prefill-1", {"decode-0"}), ("decode-1", {"prefill-0", "decode-0"})])
async def test_every_engine_that_it_could_have_pushed_to_or_received_from(ended, told):
    hosts, was_called = set(), asyncio.Event()

    def post(url, **_):
        hosts.add(URL(url).host)
        asyncio.get_running_loop().call_soon(was_called.set)  # after the other posts of this round
        return nullcontext(SimpleNamespace(raise_for_status=lambda: None))

    cache = SimpleNamespace(pods=lambda _: [pod("prefill-0"), pod("decode-0")])
    notifier = ExitNotifier(cache, SimpleNamespace(post=post))
    notifier.on_node_switched_off(Key("default", "qwen"), pod(ended))
    running = asyncio.create_task(notifier.run())
    await asyncio.wait_for(was_called.wait(), 5)
    running.cancel()
    assert hosts == told
