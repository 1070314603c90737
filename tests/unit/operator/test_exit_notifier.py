"""Who is told that an engine's container has ended."""

import asyncio
from types import SimpleNamespace

import pytest
from yarl import URL

from kvpush_operator.act import exit_notifier
from kvpush_operator.act.exit_notifier import ExitNotifier
from kvpush_operator.observe.cache import Key
from kvpush_operator.views.pods import Pod


def pod(name):
    metadata = {"name": name, "uid": name, "labels": {"kvpush.io/role": name.partition("-")[0]}}
    status = {"podIP": name, "containerStatuses": [{"name": "vllm", "started": True}]}
    return Pod.parse({"metadata": metadata, "spec": {}, "status": status})


@pytest.mark.parametrize("ended", ["prefill-1", "decode-1"])
async def test_every_engine_since_any_may_have_lent_to_any_other(ended):
    hosts, was_called = set(), asyncio.Event()

    async def post(key, url, body):
        hosts.add(URL(url).host)
        asyncio.get_running_loop().call_soon(was_called.set)  # after the other posts of this round
        return True

    cache = SimpleNamespace(pods=lambda _: [pod("prefill-0"), pod("decode-0")])
    notifier = ExitNotifier(cache, SimpleNamespace(post=post))
    notifier.on_node_switched_off(Key("default", "qwen"), pod(ended))
    running = asyncio.create_task(notifier.run())
    await asyncio.wait_for(was_called.wait(), 5)
    running.cancel()
    assert hosts == {"prefill-0", "decode-0"}


async def test_a_silent_engine_delays_no_other_notice_and_a_refused_one_is_sent_again(monkeypatch):
    monkeypatch.setattr(exit_notifier, "RETRY_SECONDS", 0.01)
    silent, well, tries = Key("default", "silent"), Key("default", "well"), asyncio.Queue()

    async def post(key, url, body):
        tries.put_nowait(key)
        return key == silent and await asyncio.Future()

    notifier = ExitNotifier(SimpleNamespace(pods=lambda _: [pod("decode-0")]), SimpleNamespace(post=post))
    running = asyncio.create_task(notifier.run())
    async with asyncio.timeout(5):
        notifier.on_node_switched_off(silent, pod("prefill-1"))
        assert await tries.get() == silent
        notifier.on_node_switched_off(well, pod("prefill-2"))
        assert [await tries.get(), await tries.get()] == [well, well]
    running.cancel()
