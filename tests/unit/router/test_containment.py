"""One request's cost is bounded, every wait ends, and one fault stays one fault."""

import asyncio
import json

import pytest
from aiohttp import web

from kvpush_connector.contract import Progress
from kvpush_connector.load_report import LoadReport
from kvpush_router.fleet import member
from kvpush_router.request import dead_connections
from kvpush_router.settings import MAX_SEQUENCES, FallbackPolicy
from tests.support.scripted_engines import event, hang, open_stream, status


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(dead_connections, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(member, "POLL_SECONDS", 0.02)


def once(engine, script):
    """The next request gets the script, and later ones an answer."""

    async def first(request, seen):
        engine.script = engine.alone = engine.answer
        return await script(request, seen)

    engine.script = engine.alone = first


async def half_an_answer(request, seen):
    response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": "99"})
    await response.prepare(request)
    await response.write(b"{")
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ["a"] * 1024, "n": 17}, "16,384 sequences"),
        ({"prompt": [[1]] * 1024, "n": " 1_7 "}, "16,384 sequences"),
        ({"prompt": None, "prompt_embeds": ["a"] * 1024, "n": 17}, "16,384 sequences"),
        ({"prompt": "word " * 100_000, "n": 200}, "copies its prompt"),
        ({"prompt": ["a"] * 1024, "allowed_token_ids": list(range(20_000))}, "copies its prompt"),
    ],
    ids=range(5),
)
async def test_a_request_that_no_engine_could_hold_reaches_none(rig, fields, words):
    await rig.start(0, 1)
    response = await rig.ask(**fields)
    assert (response.status, words in response.content_bytes.decode(), rig.decode[0].seen) == (400, True, [])
    assert (await rig.ask(n=MAX_SEQUENCES)).status == 200


async def test_a_list_to_score_counts_once_and_its_query_for_each_item(rig):
    await rig.start(0, 1)
    for query, expected in (("short", 200), ("word " * 20_000, 400)):
        assert (await rig.ask("/generative_scoring", query=query, items=["a" * 70] * 1000)).status == expected


async def test_a_request_of_many_sequences_does_not_go_first(rig, tmp_path):
    (tmp_path / "a").write_text("a")
    await rig.start(0, 1, tenant_keys_folder=tmp_path, identity={"load": LoadReport(), "keeps_journals": True})
    rig.decode[0].script = status(200)
    for n in (512, 1):
        await rig.ask(headers={"X-Api-Key": "a"}, n=n)
    assert [seen.transfer.get("goes_first") for seen in rig.decode[0].seen] == [None, True]


@pytest.mark.parametrize(("n", "engines"), [(512, 1), (1, 2)])
async def test_a_request_that_hangs_engines_is_not_given_to_the_whole_fleet(rig, quick_checks, n, engines):
    await rig.start(0, 4)
    for engine in rig.decode:

        async def hangs_it(request, seen, engine=engine):
            engine.report(is_hung=True, problem="hung")
            await hang(request, seen)

        engine.alone = hangs_it
    response = await rig.ask(n=n)
    assert (response.status, response.headers["X-Should-Retry"]) == (502, "false")
    assert sum(bool(engine.seen) for engine in rig.decode) == engines


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prefills", "script"), [(0, hang), (0, half_an_answer), (1, hang), (1, half_an_answer)])
async def test_a_request_whose_connection_dies_is_sent_again_and_nothing_is_blamed(
    rig, quick_checks, prefills, script, stream
):
    await rig.start(prefills, 1, fallback_policy=FallbackPolicy.FAIL if prefills else FallbackPolicy.LOCAL)
    decode = rig.decode[0]
    decode.progress, decode.sent_bytes = Progress.GENERATING, 99
    once(decode, script)
    assert ((await rig.ask(stream=stream)).status, len(decode.seen)) == (200, 2)
    assert rig.metric("handoffs_total") == rig.metric("handoffs_total", outcome="ok") == prefills


async def test_a_stream_whose_connection_dies_does_not_hang(rig, quick_checks):
    await rig.start(0, 1)

    async def one_event(request, seen):
        await (await open_stream(request)).write(event(text="first"))
        await asyncio.Event().wait()

    rig.decode[0].alone, rig.decode[0].sent_bytes = one_event, 99
    first, last, _ = (await rig.ask(stream=True)).content_bytes.split(b"\n\n")
    assert (b"first" in first, b"error" in last) == (True, True)


async def test_a_quiet_answer_that_its_engine_still_has_is_waited_for(rig, quick_checks):
    await rig.start(0, 1)
    decode = rig.decode[0]

    async def slowly(request, seen):
        await rig.until(lambda: decode.checks > 2 * dead_connections.LOST_CHECKS_TO_FAIL)
        return await decode.answer(request, seen)

    decode.alone, decode.sent_bytes = slowly, 0
    assert ((await rig.ask()).status, len(decode.seen)) == (200, 1)


async def test_an_engine_that_cannot_be_asked_has_a_deadline(rig, quick_checks, monkeypatch):
    monkeypatch.setattr(dead_connections, "SILENT_ANSWER_SECONDS", 0.1)
    await rig.start(0, 1, launched=False)
    once(rig.decode[0], hang)
    assert ((await rig.ask()).status, len(rig.decode[0].seen)) == (200, 2)


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_an_idle_connection_that_closes_as_it_is_reused_is_nobodys_fault(rig, role):
    await rig.start(fallback_policy=FallbackPolicy.FAIL)
    engine, used = getattr(rig, role)[0], set()

    async def closes_used_connections(request, seen):
        if request.transport in used:
            request.transport.abort()
            return web.Response()
        used.add(request.transport)
        return await engine.answer(request, seen)

    engine.script = closes_used_connections
    assert [(await rig.ask()).status for _ in range(6)] == [200] * 6
    assert len(engine.seen) > 6 == rig.metric("handoffs_total")


@pytest.mark.parametrize(("serves_alone", "answer"), [(True, "decode-0"), (False, None)])
async def test_an_engine_that_can_still_serve_is_used_before_anyone_gets_503(rig, quick_checks, serves_alone, answer):
    load = LoadReport(step_seconds=0.01, seconds_per_token=4e-5)
    await rig.start(0, 2, identity={"load": load}, min_remote_prefill_tokens=None)
    rig.decode[0].report(problem="starved", serves_alone=serves_alone)
    await rig.until(lambda: len(rig.router.fleet.usable) == 1)
    assert {(await rig.ask()).headers["X-KVPush-Engine"] for _ in range(8)} == {"decode-1"}
    await rig.decode[1].stop()
    assert json.loads((await rig.ask()).content_bytes).get("text") == answer


async def test_an_ended_request_is_not_kept_by_the_search_for_dead_connections(rig):
    await rig.start(0, 1)
    search, was_followed = rig.router._dead_connections, []

    async def checked_once(request, seen):
        response = await open_stream(request)
        await response.write(event(text="first"))
        await rig.until(lambda: rig.metric("first_byte_seconds_count"))
        await search._check(rig.router.fleet.usable[0])
        was_followed.append(bool(search._quiet))
        return response

    rig.decode[0].alone = checked_once
    await rig.ask(stream=True)
    await rig.until_idle()
    assert was_followed == [True] and not search._quiet
