"""Agents' clients, on one prefill and two decode engines behind two routers that have tenants and default settings.

Only decode has the flags that shape usage and limit logprobs. The last test kills an engine.
"""

import asyncio
import json
import random
from types import SimpleNamespace

import aiohttp
import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from kvpush_lab.scenarios.agents import agent_turn
from kvpush_lab.scenarios.apis import Answer, Api
from tests.support.asking import computed_tokens, fresh_prompt, identity
from tests.support.cutting_proxy import Cuts, cutting_proxy
from tests.support.silent_proxy import silent_proxy

QUICK_STEPS = json.dumps({"pace_base_ms": 10, "pace_token_ms": 0.01})
FLAGS = [f"--hf-overrides={QUICK_STEPS}", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
FLAGS += [f"--served-model-name={Model.PACED.served_name}"]
KEY = {"X-Api-Key": "a"}


@pytest.fixture(scope="module")
def fleet(stack):
    stack.engine_variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    prefill = stack.start_engine(Role.PREFILL, Model.PACED_LONG, flags=FLAGS)
    only_decode = ["--enable-prompt-tokens-details", "--max-logprobs=40"]
    decodes = [stack.start_engine(Role.DECODE, Model.PACED_LONG, flags=FLAGS + only_decode) for _ in range(2)]
    stack.wait_for_engines()
    (keys := stack.folder / "keys").mkdir()
    (keys / "a").write_text("a")
    flags = f"--tenant-keys={keys}", "--probes-per-minute=0"  # probes would count as computed tokens
    urls, fixed = [stack.start_router(*flags).url for _ in range(2)], stack.start_router(*flags, "--roles=Fixed").url
    return SimpleNamespace(prefill=prefill, decodes=decodes, urls=urls, fixed=fixed, router_flags=flags)


def ask(url, body=None):
    with client.request(url, body, headers=KEY) as response:
        return list(client.events(response)) if body and body.get("stream") else json.load(response), response.headers


def computed(fleet):
    return sum(computed_tokens(each.url) for each in (fleet.prefill, *fleet.decodes))


def read(events):
    answer = Answer()
    for event in events:
        assert not event.get("error"), event
        answer.add(event)
    return answer.text, answer.output_tokens, len(answer.ids)


@pytest.mark.parametrize("api", Api)
def test_no_follow_up_changes_engine_or_is_computed_again(fleet, api):
    """The first answer lasts for a few of the routers' polls, as any does whose prompt is costly."""
    for session in range(2):
        bodies = [agent_turn(api, f"{api} {session}", turn, 2 if turn else 80) for turn in range(4)]
        turns, before = [ask(fleet.urls[0] + api, bodies[0])[1]], computed(fleet)
        turns += [ask(fleet.urls[turn % 2] + api, body)[1] for turn, body in enumerate(bodies[1:], 1)]
        assert len({each["X-KVPush-Engine"] for each in turns}) == 1
        assert computed(fleet) - before < 3 * 150  # of prompts that each have about 900 tokens


@pytest.mark.parametrize("stream", [False, True])
def test_usage_has_prefills_counts_though_only_decode_has_the_flag(fleet, stream):
    def usage_of(api, question):
        texts = f"{api} {stream} " + "word " * 900, "Yes.", question
        messages = [
            {"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts, strict=True)
        ]
        answer, headers = ask(fleet.fixed + api, api.body("", 2, stream) | {"messages": messages})
        assert headers["X-KVPush-Served"] == "split"
        return [each["usage"] for each in (answer if stream else [answer]) if each.get("usage")][-1]

    unseen, partly_seen = usage_of(Api.CHAT, "Why?"), usage_of(Api.CHAT, "And? " * 900)
    assert unseen["prompt_tokens_details"]["cached_tokens"] == 0
    assert partly_seen["prompt_tokens_details"]["cached_tokens"] == unseen["prompt_tokens"] // 64 * 64
    usage = usage_of(Api.MESSAGES, "Why?")
    assert usage["cache_read_input_tokens"] == 0
    assert usage["input_tokens"] + usage["cache_creation_input_tokens"] == pytest.approx(unseen["prompt_tokens"], abs=5)


def test_a_stored_response_has_the_usage_that_its_client_was_given(fleet):
    for ending in ("first " * 400, "second " * 600):
        posted, _ = ask(fleet.fixed + Api.RESPONSES, Api.RESPONSES.body("stored " * 600 + ending, 2, False))
        assert ask(f"{fleet.urls[1]}{Api.RESPONSES}/{posted['id']}")[0]["usage"] == posted["usage"]
    assert 500 < posted["usage"]["input_tokens_details"]["cached_tokens"] < 700


def test_a_limit_that_only_decode_has_raised_holds_for_a_long_prompt_too(fleet):
    for number, url in enumerate([fleet.fixed, *fleet.urls * 4]):
        body = Api.CHAT.body(f"{number} " + "limit " * 900, 2, False) | {"logprobs": True, "top_logprobs": 30}
        (choice,) = ask(url + Api.CHAT, body)[0]["choices"]
        assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 30


def test_thousands_of_sequences_that_go_first_hang_no_engine(fleet):
    body = {"prompt": "hi", "n": 2048, "max_tokens": 1, "kv_transfer_params": {"goes_first": True}}
    assert len(client.request_json(fleet.decodes[0].url + Api.COMPLETIONS, body, timeout=60)["choices"]) == 2048
    assert identity(fleet.decodes[0])["problem"] is None


def test_a_stream_that_is_left_early_is_charged_what_the_engine_made(fleet):
    def charged(kind):
        return client.Scrape(fleet.urls[0]).total("kvpush_router_tenant_tokens_total", kind=kind)

    def made():
        return sum(client.Scrape(each.url).total("vllm:generation_tokens_total") for each in fleet.decodes)

    before = charged("prompt"), charged("completion"), made()
    body = {"prompt": [fresh_prompt(150), fresh_prompt(50)], "n": 2, "max_tokens": 9000, "stream_interval": 50}
    with client.request(fleet.urls[0] + Api.COMPLETIONS, body | {"stream": True}, headers=KEY) as response:
        assert len([event for event, _ in zip(client.events(response), range(8), strict=False)]) == 8
    assert wait_until(lambda: charged("prompt") - before[0], "the charge") == 200
    assert 200 < charged("completion") - before[1] == pytest.approx(made() - before[2], abs=12)


async def test_requests_whose_connections_die_silently_are_answered_all_the_same(stack, fleet):
    bodies = [Api.CHAT.body(f"silence {stream} " * 200, 40, stream) for stream in (False, True)]
    expected = [(await asyncio.to_thread(ask, fleet.prefill.url + Api.CHAT, body))[0] for body in bodies]
    async with silent_proxy(fleet.decodes[0].url, after_bytes=1500) as proxy, aiohttp.ClientSession() as session:
        members = [f"--prefill={fleet.prefill.url}", f"--decode={proxy.url}"]
        router = await asyncio.to_thread(stack.start_router_for, members, "--fallback-policy=Fail")

        async def answer(body):
            async with session.post(router.url + Api.CHAT, json=body) as response:
                lines = (await response.read()).splitlines()
            return read(json.loads(line.removeprefix(b"data: ")) for line in lines if b"{" in line)

        proxy.marks = {b"silence False", b"silence True"}
        assert await asyncio.gather(*map(answer, bodies)) == [read([expected[0]]), read(expected[1])]
        assert not proxy.marks
    router.daemon.kill()


async def test_every_agents_stream_survives_its_engine(stack, fleet):
    """The streams begin while the routers know one decode engine, and are held half way until that is killed."""
    cuts, bodies = Cuts(random.Random(0), of_any_salt=[40] * len(Api)), {a: agent_turn(a, "kill", 2, 80) for a in Api}

    def answer(url, api):
        return read(ask(url + api, bodies[api])[0])

    def wait_for_decodes(count):
        wait_until(lambda: all(client.request_json(f"{url}/health")[Role.DECODE] == count for url in urls), "decodes")

    unbroken = [answer(fleet.prefill.url, api) for api in Api]
    victim, survivor = fleet.decodes
    async with cutting_proxy(victim.url, cuts) as first, cutting_proxy(survivor.url, cuts) as second:
        members = [f"--prefill={fleet.prefill.url}", f"--decode={first.url}", f"--decode={second.url}"]
        urls = [(await asyncio.to_thread(stack.start_router_for, members, *fleet.router_flags)).url for _ in range(2)]
        second.is_open = False
        await asyncio.to_thread(wait_for_decodes, 1)
        answers = asyncio.gather(*(asyncio.to_thread(answer, urls[n % 2], api) for n, api in enumerate(Api)))
        await asyncio.to_thread(wait_until, lambda: cuts.stopped == len(Api), "every stream to be held")
        second.is_open = True
        await asyncio.to_thread(wait_for_decodes, 2)
        victim.daemon.kill()
        cuts.may_close.set()
        assert await answers == unbroken
    assert sum(client.Scrape(url).total("kvpush_router_resumed_streams_total") for url in urls) == len(Api)
