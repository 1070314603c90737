import asyncio
import json
from collections import Counter

import pytest

from kvpush_common.plan import PlannedPair, plan_of
from kvpush_connector.contract import Connector, Role, Topology
from kvpush_router.fleet.discovery import Membership
from kvpush_router.fleet.intent import Intent
from kvpush_router.settings import FallbackPolicy
from tests.support.scripted_engines import event, open_stream


@pytest.mark.parametrize("stream", [False, True])
async def test_push_legs_leave_together(rig, stream):
    await rig.start()
    (prefill,), (decode,) = rig.prefill, rig.decode

    async def only_once_decode_has_its_leg(request, seen):
        await rig.until(lambda: decode.seen)
        return await prefill.answer(request, seen)

    prefill.script = only_once_decode_has_its_leg
    response = await rig.ask(stream=stream, max_tokens=50)
    assert (response.status, response.headers["X-KVPush-Served"]) == (200, "split")
    assert b"decode-0" in response.content_bytes
    (first,), (second,) = prefill.seen, decode.seen
    assert first.headers["X-Request-Id"] == second.headers["X-Request-Id"] == second.transfer["remote_request_id"]
    assert (first.body["max_tokens"], first.body["stream"], second.body["max_tokens"]) == (1, False, 50)
    expected = {"remote_engine_id": "prefill-0.1", "remote_host": "127.0.0.1", "remote_port": 5600, "tp_size": 1}
    assert expected.items() <= second.transfer.items()
    await rig.until_idle()


async def test_pull_legs_run_in_turn(rig):
    await rig.start(connector=Connector.NIXL_PULL)
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"
    assert rig.decode[0].seen[0].transfer["remote_block_ids"] == [[7]]


async def test_engines_that_kvpush_did_not_launch_overlap_from_the_second_request(rig):
    await rig.start(connector=Connector.NIXL_PUSH, launched=False)
    assert [(await rig.ask()).status for _ in range(2)] == [200, 200]
    assert ["remote_block_ids" in seen.transfer for seen in rig.decode[0].seen] == [True, False]


async def test_it_obeys_the_plans_weights(rig):
    await rig.start(decode=3)
    rig.router.fleet.set_plan(
        plan_of({("prefill-0", f"decode-{n}"): PlannedPair(w) for n, w in enumerate([0.8, 0.2, 0])})
    )
    served = Counter([(await rig.ask(prompt=f"{n}")).headers["X-KVPush-Engine"] for n in range(200)])
    assert served["decode-0"] > 2 * served["decode-1"] > 0
    assert served["decode-2"] == 0


@pytest.mark.parametrize("other", [{"pairing_key": "new"}, {"topology": Topology(zone="b")}])
async def test_only_equal_keys_in_one_zone_pair(rig, other):
    await rig.start(identity={"topology": Topology(zone="a")})
    stranger = await rig.add(Role.DECODE, **other)
    await rig.announce(*rig.prefill, *rig.decode)
    for _ in range(20):
        await rig.ask()
    assert not any(seen.transfer for seen in stranger.seen)


async def test_an_engine_that_leaves_gets_no_new_work_and_finishes_its_stream(rig):
    await rig.start()
    old, go_on = rig.decode[0], asyncio.Event()

    async def slowly(request, seen):
        response = await open_stream(request)
        await response.write(event(text="first"))
        await go_on.wait()
        await response.write(event(text="last"))
        return response

    old.script = slowly
    async with rig.http.post("/v1/completions", json={"prompt": "Hello", "stream": True}) as stream:
        await rig.announce(*rig.prefill, await rig.add(Role.DECODE))
        assert (await rig.ask()).headers["X-KVPush-Engine"] == "decode-1"
        go_on.set()
        assert await stream.read() == event(text="first") + event(text="last")


@pytest.mark.parametrize(("prefill", "decode"), [(1, 0), (0, 1)])
async def test_either_role_serves_alone_and_is_counted(rig, prefill, decode):
    await rig.start(prefill, decode)
    response = await rig.ask()
    assert (response.status, response.headers["X-KVPush-Served"]) == (200, "fallback; reason=no_pair")
    assert rig.metric("fallbacks_total", reason="no_pair") == 1


async def test_with_no_engine_it_is_healthy_and_answers_503(rig):
    await rig.start(0, 0)
    assert (await rig.http.get("/health")).status == 200
    response = await rig.ask()
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert "No engine is ready" in json.loads(response.content_bytes)["error"]["message"]


async def test_metrics_count_requests_and_forget_pairs_that_are_gone(rig):
    await rig.start()
    await rig.ask()
    page = await (await rig.http.get("/metrics")).text()
    assert 'kvpush_router_requests_total{route="/v1/completions",status="200"} 1.0' in page
    assert 'kvpush_router_handoffs_total{decode="decode-0",outcome="ok",prefill="prefill-0"} 1.0' in page
    await rig.announce(*rig.prefill)
    await rig.until(lambda: "decode-0" not in rig.router.fleet.names())
    assert "decode-0" not in await (await rig.http.get("/metrics")).text()


def slices(*pods):
    """Each pod is its address, its uid and its conditions."""
    endpoints = [
        {"addresses": [ip], "targetRef": {"uid": uid}, "conditions": conditions} for ip, uid, conditions in pods
    ]
    metadata = {"labels": {"kvpush.io/role": "decode"}}
    return [
        {"metadata": metadata, "ports": [{"name": "http", "port": 8000}], "endpoints": endpoints},
        {"metadata": metadata, "ports": None, "endpoints": None},
    ]


def test_a_pod_is_a_member_from_when_it_is_ready_until_it_terminates():
    membership, ready, unready = Membership(), {"ready": True}, {"ready": False}
    both = {"http://10.0.0.1:8000": "decode", "http://[fd00::3]:8000": "decode"}
    assert (
        membership.update(slices(("10.0.0.1", "a", ready), ("10.0.0.2", "b", unready), ("fd00::3", "c", ready))) == both
    )
    assert membership.update(slices(("10.0.0.1", "a", unready), ("fd00::3", "c", unready))) == both
    assert (
        membership.update(slices(("10.0.0.1", "a", ready | {"terminating": True}), ("fd00::3", "new", unready))) == {}
    )


@pytest.mark.parametrize(("policy", "alone"), [("Local", 200), ("Fail", 503)])
async def test_ready_fails_exactly_when_a_request_would_and_health_does_not(rig, policy, alone):
    await rig.start(fallback_policy=FallbackPolicy(policy))

    async def statuses():
        return [(await rig.ask()).status, (await rig.http.get("/ready")).status, (await rig.http.get("/health")).status]

    assert await statuses() == [200, 200, 200]
    await rig.prefill[0].stop()
    assert await statuses() == [alone, alone, 200]
    report = await (await rig.http.get("/kvpush/account")).json()
    assert report["endpoints"] == {rig.prefill[0].url: "silent", rig.decode[0].url: "serving"}
    await rig.decode[0].stop()
    assert await statuses() == [503, 503, 200]
    assert rig.metric("server_errors_total") == 1 + (alone == 503)


async def test_a_suspended_model_says_so_and_that_is_no_server_error(rig):
    await rig.start()
    rig.router.fleet.set_members({}, Intent(is_suspended=True))
    response = await rig.ask()
    assert (response.status, rig.metric("server_errors_total")) == (503, 0)
    assert b"suspended" in response.content_bytes
