import json
from collections import Counter

import pytest

from kvpush_connector.contract import Connector, Progress
from kvpush_lab.scenarios.agents import agent_turn
from kvpush_lab.scenarios.apis import Api
from kvpush_router.codecs import routes
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.scheduling.affinity import estimate_affinity
from kvpush_router.scheduling.cache_index import CacheIndex
from kvpush_router.scheduling.load import Load
from kvpush_router.scheduling.placement import Reason, Unsplit
from tests.support.fleets import fleet_of

SYSTEM = {"role": "system", "content": "Be brief. " * 400}


def chat(opening, turns, role_first=True):
    messages = [SYSTEM, {"role": "user", "content": opening}]
    for turn in range(turns):
        messages += [{"role": "assistant", "content": f"Answer {turn}. " * 100}, {"role": "user", "content": "Why?"}]
    return [dict(sorted(message.items(), reverse=role_first)) for message in messages]


def facts(prompt):
    route, field = (routes.COMPLETIONS, "prompt") if isinstance(prompt, str) else (routes.CHAT, "messages")
    return ApiRequest.of(route, json.dumps({field: prompt}).encode()).facts


def choose(fleet, prompt):
    pair = fleet.place(facts(prompt)).pair
    return pair.prefill.name, pair.decode.name


@pytest.mark.parametrize("role_first", [True, False])
def test_every_turn_of_a_conversation_goes_to_one_decode_engine_from_every_router(role_first):
    for number in range(20):
        routers = [fleet_of(3, 4) for _ in range(4)]
        turns = [chat(f"Question {number}", turn, role_first) for turn in range(4)]
        assert len({choose(router, turn) for router, turn in zip(routers, turns, strict=True)}) == 1


def test_a_shared_prompt_goes_to_one_prefill_engine_while_its_conversations_spread():
    fleet = fleet_of(3, 4)
    first = fleet.placer.begin(facts(chat("First", 0)))
    fleet.placer.reserve(first, Unsplit(fleet.endpoints["d0"], Reason.NO_PAIR), 0).release()
    prefills, decodes = zip(*(choose(fleet, chat(f"Question {n}", 0)) for n in range(2000)), strict=True)
    assert len(set(prefills)) == 1
    assert all(420 < count < 580 for count in Counter(decodes).values())


@pytest.mark.parametrize("api", Api)
def test_no_follow_up_of_an_agent_changes_engine_whichever_of_two_routers_it_reaches(api):
    routers, used = [fleet_of(1, 4) for _ in range(2)], set()
    route = next(each for each in routes.ROUTES if each.path == api)
    for session in range(12):
        engines = set()
        for turn in range(5):
            router = routers[(session + turn) % 2]
            read = ApiRequest.of(route, json.dumps(agent_turn(api, f"{session}", turn)).encode()).facts
            assert read.can_split and read.can_resume
            placement = router.place(read)
            router.placer.reserve(router.placer.begin(read), placement, 0).release()
            engines.add(placement.endpoint.name)
        assert len(engines) == 1
        used |= engines
    assert len(used) > 2  # although all share their instructions


@pytest.mark.parametrize("api", [Api.CHAT, Api.RESPONSES, Api.MESSAGES])
def test_an_agents_history_counts_as_cached(api):
    route = next(each for each in routes.ROUTES if each.path == api)
    read = ApiRequest.of(route, json.dumps(agent_turn(api, "a", 3)).encode()).facts
    assert estimate_affinity(read.prefix, read.tokens, CacheIndex()).new_tokens < 50 < read.tokens / 10


def test_how_its_json_is_written_changes_nothing():
    messages = chat("Où ça ?", 2)
    as_parts = [each | {"content": [{"type": "text", "text": each["content"]}], "name": None} for each in messages]
    written = [json.dumps({"messages": messages}), json.dumps({"messages": as_parts}, indent=2, ensure_ascii=False)]
    first, second = (ApiRequest.of(routes.CHAT, each.encode()).facts for each in written)
    assert first == second


@pytest.mark.parametrize(
    "cut", ["\ud83d", "\ude00", "\\ud83d\ude00", "\\\ud83d\ude00 \ud83d\ud83d\ude00"], ids=range(4)
)
def test_half_a_character_in_a_later_turn_does_not_change_the_conversation(cut):
    messages = chat("Why \N{GRINNING FACE}", 1)
    later = [*messages, {"role": "user", "content": cut}]
    assert facts(later).prefix.conversation == facts(messages).prefix.conversation


@pytest.mark.parametrize("header", ["x-claude-code-session-id", "x-session-affinity", "session-id", "X-Session-ID"])
async def test_a_session_header_keeps_requests_together_though_they_share_no_text(rig, header):
    await rig.start(1, 4)

    async def engines_of(session):
        answers = [await rig.ask(headers={header: session}, prompt=f"{n} {session}") for n in range(4)]
        return frozenset(each.headers["X-KVPush-Engine"] for each in answers)

    used = {await engines_of(f"session-{number}") for number in range(8)}
    assert {len(each) for each in used} == {1} and len(used) > 1


def test_load_overrules_the_caches():
    fleet, prompt = fleet_of(2, 2), chat("Question", 2)
    prefill, decode = choose(fleet, prompt)
    fleet.placer.reserve(fleet.placer.begin(facts(prompt)), fleet.place(facts(prompt)), 0).release()
    Load(fleet.endpoints[prefill], 100)
    assert choose(fleet, prompt) == (prefill, decode)
    Load(fleet.endpoints[prefill], 50_000)
    for _ in range(5):
        Load(fleet.endpoints[decode], 0)
    assert not {prefill, decode} & set(choose(fleet, prompt))


async def test_a_short_prompt_skips_the_handoff(rig):
    await rig.start(min_remote_prefill_tokens=256)
    assert (await rig.ask(prompt=[1] * 255)).headers["X-KVPush-Served"] == "local; reason=short_prompt"
    assert (await rig.ask(prompt=[1] * 256)).headers["X-KVPush-Served"] == "split"


@pytest.mark.parametrize("has_it", [True, False])
async def test_decode_decides_whether_a_follow_up_is_split(rig, has_it):
    await rig.start(min_remote_prefill_tokens=256)
    decode = rig.decode[0]
    decode.progress = Progress.GENERATING if has_it else Progress.WAITING

    async def alone_once_asked(request, seen):
        await rig.until(lambda: decode.asked)
        rig.decode[0].prefilled[seen.headers["X-Request-Id"]].set()
        return await decode.answer(request, seen)

    decode.script = alone_once_asked if has_it else decode.answer
    response = await rig.ask("/v1/chat/completions", messages=chat("Question", 2))
    assert response.headers["X-KVPush-Served"] == ("local; reason=cached_prefix" if has_it else "split")
    assert (len(rig.prefill[0].seen), [seen.transfer["local_below"] for seen in decode.seen]) == (not has_it, [256])
    await rig.until_idle()


async def test_a_stock_connector_cannot_check_a_guess_so_none_is_made(rig):
    await rig.start(connector=Connector.NIXL_PUSH, min_remote_prefill_tokens=256)
    assert (await rig.ask("/v1/chat/completions", messages=chat("Question", 2))).headers["X-KVPush-Served"] == "split"
