"""The servers that each pod of a wide engine runs, and how its pods meet. tests/engines runs them with real vLLM."""

import asyncio
import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvpush_connector.caches import cache_variables
from kvpush_connector.contract import SPAN_VARIABLE, Span
from kvpush_connector.group import supervisor
from kvpush_connector.group.group_status import GroupStatus, Report
from kvpush_connector.group.rendezvous import ROUTE, Follower, Leader
from kvpush_connector.group.servers import plan_servers
from kvpush_connector.group.supervisor import Settings, Supervisor
from kvpush_connector.shape import Shape
from kvpush_connector.transport.rank_channel import Addresses


def reports(count, first=0, **fields):
    return [Report(f"set-{first + n}", f"uid{n}", f"10.0.0.{n}", **fields) for n in range(count)]


def servers(shape, place):
    return plan_servers(shape, reports(shape.pods), place, 8000, 8100)


def flags(server):
    return {name: value for name, _, value in (flag.partition("=") for flag in server.flags)}


@given(st.sampled_from([1, 2, 3, 4, 8, 16]), st.integers(1, 4), st.integers(1, 32), st.integers(1, 8))
def test_an_even_shape_uses_every_gpu_once_and_serves_every_endpoint_once(tensor, pipeline, data, node):
    shape = Shape.on_nodes(tensor, pipeline, data, node)
    if not shape.is_even:
        with pytest.raises(ValueError, match="evenly"):
            Shape.from_json(shape.to_json())
        return
    assert shape.pod_ranks <= node and shape.pod_ranks * shape.pods == tensor * pipeline * data
    served = []
    for place in range(shape.pods):
        own = servers(shape, place)
        served += [int(flags(each).get("--data-parallel-rank", 0)) for each in own if each.port]
        if len(own) > 1:
            gpus = [int(gpu) for each in own for gpu in flags(each)["--device-ids"].split(",")]
            assert gpus == list(range(shape.pod_ranks))
            assert [each.port for each in own] == list(range(8000, 8000 + len(own)))
    assert served == list(range(data))


def test_the_second_node_of_a_data_parallel_engine_has_the_upper_ranks():
    last = servers(Shape(data=16, pods=2), 1)[-1]
    assert (last.name, last.port, last.env["VLLM_HOST_IP"]) == ("set-1-dp15", 8007, "10.0.0.1")
    assert flags(last).items() >= {"--data-parallel-address": "10.0.0.0", "--device-ids": "7"}.items()


def test_the_second_node_of_a_tensor_group_is_headless_and_its_ranks_listen_there():
    (server,) = servers(Shape(tensor=16, pods=2), 1)
    assert server.port is None
    assert flags(server).items() >= {"--headless": "", "--node-rank": "1", "--master-addr": "10.0.0.0"}.items()
    span = Span(("10.0.0.0", "10.0.0.1"), ("uid0", "uid1"), 8103)
    assert server.env[SPAN_VARIABLE] == span.to_json()
    where = [Addresses("id", 16, span).of(rank) for rank in (None, 7, 8)]
    assert where == ["tcp://10.0.0.0:8103", "tcp://10.0.0.0:8111", "tcp://10.0.0.1:8112"]


def test_an_engine_serves_only_while_every_pod_is_well_and_heard():
    well = reports(2, is_well=True)
    assert GroupStatus(well, {"set-1": 1}).problem is None
    assert "set-1" in GroupStatus([well[0], replace(well[1], is_well=False)], {}).problem
    assert (GroupStatus(well, {"set-1": 5}).problem, GroupStatus(well, {"set-1": 5}).lost) == (
        "pod set-1 of its engine is silent",
        None,
    )
    assert GroupStatus(well, {"set-1": 31}).lost == "set-1"


@pytest.mark.parametrize("notices", [0, 40])
async def test_a_pod_waits_on_for_as_long_as_another_gets_its_weights(monkeypatch, notices):
    now, percents = SimpleNamespace(seconds=0), iter(range(1, notices + 1))
    waiting = Supervisor(Settings(Shape(tensor=2, pods=2), reports(1)[0], "{pod}", 0, 0, 0), list)

    async def tick():
        now.seconds += supervisor.NOTICE_SECONDS + 1

    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(waiting, "_tick", tick)
    monkeypatch.setattr(waiting, "_percents_of_weights", lambda: [None, next(percents, notices)])
    with pytest.raises(supervisor.Ended, match="set-1"):
        await waiting._meet()
    after_the_last_progress = now.seconds - notices * (supervisor.NOTICE_SECONDS + 1)
    assert after_the_last_progress == pytest.approx(supervisor.MEETING_SECONDS, abs=supervisor.NOTICE_SECONDS)


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.fixture
async def rendezvous():
    """The host of pods 3 to 5, and a function that has another pod attend."""
    leader, app = Leader(reports(1, first=3)[0], Shape(tensor=3, pods=3)), web.Application()
    app.router.add_get(ROUTE, leader.receive_follower)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)

        async def join(number):
            follower = Follower(reports(1, first=number)[0], "set-3", f"http://127.0.0.1:{runner.addresses[0][1]}")
            session = await stack.enter_async_context(aiohttp.ClientSession())
            attending = asyncio.create_task(follower.attend(session))

            async def leave():
                attending.cancel()
                await session.close()

            stack.push_async_callback(leave)
            return follower, leave

        yield leader, join


async def test_a_rendezvous_begins_only_with_all_of_its_own_pods_and_one_that_left_early_does_not_count(rendezvous):
    leader, join = rendezvous
    await join(7)  # of the next engine, at an address that DNS still gives
    _, leave = await join(4)
    await until(lambda: leader.awaited() == "set-5")
    await leave()
    await until(lambda: leader.awaited() == "set-4, set-5")
    assert (leader.status(), leader.left) == (None, None)


async def test_a_pod_that_hangs_up_ends_the_rendezvous_and_its_successor_cannot_join_it(rendezvous):
    leader, join = rendezvous
    (follower, _), (_, leave) = await join(4), await join(5)
    await until(leader.status)
    await leader.send()
    await until(follower.status)
    assert [each.pod for each in follower.status().reports] == ["set-3", "set-4", "set-5"]
    await leave()
    await until(lambda: leader.left == "set-5")
    async with aiohttp.ClientSession() as session, session.ws_connect(follower._url + ROUTE) as successor:
        await successor.send_bytes(msgspec.json.encode(reports(1, first=5)[0]))
        assert (await successor.receive(5)).type is aiohttp.WSMsgType.CLOSE


@pytest.mark.parametrize(
    ("given_variables", "filled", "moved"),
    [
        ({}, None, {"HF_HOME", "VLLM_CACHE_ROOT"}),
        ({"HF_HOME": "/weights"}, None, {"VLLM_CACHE_ROOT"}),
        ({"HF_HUB_CACHE": "/weights"}, None, {"VLLM_CACHE_ROOT"}),
        ({"XDG_CACHE_HOME": "/own"}, None, set()),
        ({}, "huggingface/hub", {"VLLM_CACHE_ROOT"}),
    ],
)
def test_caches_move_to_the_volume_unless_the_image_or_the_user_has_placed_them(
    tmp_path, given_variables, filled, moved
):
    home = tmp_path / "home"
    (home / ".cache" / (filled or "")).mkdir(parents=True)
    variables = cache_variables({"KVPUSH_CACHE": str(tmp_path), **given_variables}, home)
    assert variables.keys() == moved
    assert all(Path(folder).parent == tmp_path for folder in variables.values())


def test_vllm_compiles_elsewhere_if_the_claim_is_read_only(monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    on_the_claim = {"KVPUSH_CACHE": "/claim", "HF_HOME": "/claim", "VLLM_CACHE_ROOT": "/claim/vllm"}
    assert cache_variables(on_the_claim, Path("/root")) == {"VLLM_CACHE_ROOT": "/root/.cache/vllm"}
