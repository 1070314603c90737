"""A stream that loses its engine equals one that does not. The real model, with every API and feature.

The engines have a tokenizer that spells the full stop as `</think>`. So the model's first sentence is its reasoning.
"""

import asyncio
import json
import random
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import Literal

import agents
import aiohttp
import openai
import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client, paths
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from tests.support.asking import first_tokens, kv_use
from tests.support.cutting_proxy import Cuts, cutting_proxy
from tests.support.streams import folded

FULL_STOP = 30
SCHEMA = {
    "type": "object",
    "properties": {"zone": {"enum": ["north of the river", "south of the river"]}, "age": {"enum": [1, 2]}},
    "required": ["zone", "age"],
    "additionalProperties": False,
}
FUNCTION = {"name": "register", "description": "Registers a bird", "parameters": SCHEMA}
QUESTION = "What is the capital of France?"
STORY = "Write a story about a bird"
MESSAGES = [{"role": "user", "content": QUESTION}]
USAGE = {"stream_options": {"include_usage": True}}
COMPLETION = USAGE | {"prompt": "Once upon a time, there was", "max_tokens": 24}
CHAT = USAGE | {"messages": [{"role": "user", "content": STORY}], "max_tokens": 48}
RESPONSE = {"input": STORY, "max_output_tokens": 48}
PENALTIES = {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 1.5}
CHINESE = {"structured_outputs": {"regex": "[鬱-鬼]{8}"}}  # each character takes several tokens
JSON_FORMAT = {"name": "bird", "schema": SCHEMA}
# For each case: its route, its request, and some bytes that show that the feature was used.
CASES = {
    "completions": ("completions", COMPLETION | {"return_token_ids": True, "echo": True}, b"prompt_token_ids"),
    "completions, penalties": ("completions", COMPLETION | PENALTIES | {"prompt": "la la la la"}, b"length"),
    "completions, stop": (
        "completions",
        {"prompt": "1, 2, 3,", "stop": "7, 8, 9, 1", "max_tokens": 40},
        b'"7, 8, 9, 1',
    ),
    "completions, half characters": (
        "completions",
        COMPLETION | CHINESE | {"prompt": "</think>", "logprobs": 1, "max_tokens": 40},
        b"text_offset",
    ),
    "completions, least tokens": ("completions", COMPLETION | {"min_tokens": 12, "logit_bias": {"2": 100}}, b'"stop"'),
    "chat, reasoning": ("chat/completions", CHAT | PENALTIES, b'"reasoning"'),
    "chat, logprobs": ("chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}, b"top_logprobs"),
    "chat, structured": (
        "chat/completions",
        CHAT | {"messages": MESSAGES, "response_format": {"type": "json_schema", "json_schema": JSON_FORMAT}},
        b"of the river",
    ),
    "chat, tool": (
        "chat/completions",
        CHAT | {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
        b"tool_calls",
    ),
    "responses, reasoning": ("responses", RESPONSE | PENALTIES, b"reasoning_text.delta"),
    "responses, logprobs": (
        "responses",
        RESPONSE | {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
        b'"logprob"',
    ),
    "responses, structured": (
        "responses",
        RESPONSE | {"input": QUESTION, "text": {"format": {"type": "json_schema", **JSON_FORMAT}}},
        b"output_text.delta",
    ),
    "responses, tool": (
        "responses",
        RESPONSE | {"input": QUESTION, "tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
        b"function_call_arguments.delta",
    ),
    "messages, reasoning": ("messages", {"messages": CHAT["messages"], "max_tokens": 48}, b"thinking_delta"),
    "messages, stop": (
        "messages",
        {"messages": MESSAGES, "max_tokens": 48, "stop_sequences": ["France is Paris"]},
        b'"stop_sequence":"France',
    ),
    "messages, tool": (
        "messages",
        {
            "messages": MESSAGES,
            "max_tokens": 48,
            "tools": [{"name": "register", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any"},
        },
        b"input_json_delta",
    ),
}
MIDDLEWARE = """
async def passing(request, call_next):
    return await call_next(request)
"""


def make_thinking_tokenizer(folder):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(paths.MODELS / Model.PACED / name, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model, spare = tokenizer["model"], [tokenizer["added_tokens"].pop() for _ in range(2)]
    model["merges"] = [merge for merge in model["merges"] if "." not in merge]
    for token in spare:
        del model["vocab"][token["content"]]
    model["vocab"] |= {"</think>": FULL_STOP, "<think>": spare[0]["id"], ".": spare[1]["id"]}
    for text in ("<think>", "</think>"):
        tokenizer["added_tokens"].append(spare[0] | {"id": model["vocab"][text], "content": text, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config = {name: config[name] for name in ("chat_template", "bos_token", "eos_token")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))


@pytest.fixture(scope="module")
def engines(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    make_thinking_tokenizer(folder)
    (stack.launcher.parent / "users_own.py").write_text(MIDDLEWARE)
    flags = [f"--tokenizer={folder}", "--reasoning-parser=deepseek_r1", "--enable-prompt-tokens-details"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--kv-cache-memory-bytes=512M"]
    # These two pass events on in tasks of their own.
    decoupling = ["--middleware=users_own.passing", "--sse-keep-alive-interval=1"]
    prefill = stack.start_engine(Role.PREFILL, Model.REAL, flags=flags)
    decodes = [stack.start_engine(Role.DECODE, Model.REAL, flags=flags + more) for more in ([], decoupling)]
    stack.wait_for_engines()
    unbroken = asyncio.run(ask_all(prefill.url, "unbroken"))
    return SimpleNamespace(prefill=prefill, decodes=decodes, unbroken=unbroken)


@pytest.fixture(scope="module")
def two_routers(stack, engines):
    """Their ports."""
    routers = [stack.start_router("--min-remote-prefill-tokens=0") for _ in range(2)]
    yield [int(each.url.rpartition(":")[2]) for each in routers]
    for each in routers:
        each.daemon.kill()


async def ask_all(url, salt):
    async with aiohttp.ClientSession() as session:

        async def ask(case):
            route, body, _ = CASES[case]
            fixed = {"model": Model.REAL.served_name, "temperature": 0, "stream": True, "cache_salt": salt + case}
            async with session.post(f"{url}/v1/{route}", json=body | fixed) as response:
                assert response.status == 200, await response.text()
                return await response.read()

        return dict(zip(CASES, await asyncio.gather(*map(ask, CASES)), strict=True))


@asynccontextmanager
async def cuttable(stack, engines, seed, *flags):
    cuts = Cuts(random.Random(seed))
    async with AsyncExitStack() as opened:
        proxies = [await opened.enter_async_context(cutting_proxy(each.url, cuts)) for each in engines.decodes]
        members = [f"--prefill={engines.prefill.url}", *(f"--decode={proxy.url}" for proxy in proxies)]
        router = await asyncio.to_thread(stack.start_router_for, members, *flags)
        opened.callback(router.daemon.kill)
        yield router, proxies, cuts


def plan_cuts(engines, cuts, salt, times):
    for case, stream in engines.unbroken.items():
        events = stream.count(b"data: {")  # about one for each token
        cuts.after_tokens[salt + case] = [cuts.chance.randint(1, max(1, events // times)) for _ in range(times)]


def assert_unbroken(engines, streams):
    for case, stream in streams.items():
        assert folded(stream) == folded(engines.unbroken[case]), case


@pytest.mark.parametrize("case", CASES)
def test_each_case_uses_its_feature(engines, case):
    assert CASES[case][2] in engines.unbroken[case] + repr(folded(engines.unbroken[case])).encode()
    assert b'"error":{' not in engines.unbroken[case]


@pytest.mark.qualify
@pytest.mark.parametrize("seed", range(12))
async def test_a_stream_that_is_cut_twice_at_random_bytes_equals_the_unbroken_one(stack, engines, seed):
    """The second resume comes back to an engine that has cached more than the prompt. Odd seeds use no handoff."""
    async with cuttable(stack, engines, seed, f"--min-remote-prefill-tokens={seed % 2 * 1000}") as (router, _, cuts):
        plan_cuts(engines, cuts, f"{seed}", times=2)
        before = sum(first_tokens(each.url) for each in engines.decodes)
        cuts.may_close.set()
        assert_unbroken(engines, await ask_all(router.url, f"{seed}"))
        assert cuts.stopped == 2 * len(CASES)
        # A first attempt starts from prefill's token, unless it has logprobs, a grammar or a least length.
        assert sum(first_tokens(each.url) for each in engines.decodes) - before == (0 if seed % 2 else 7)
        assert {bool(each.get("do_remote_prefill")) for each in cuts.resumes} == {seed % 2 == 0}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda steps: [[[10**9], *steps[0][1:]]], "not in the vocabulary"),
        (lambda steps: steps * 30, "would have stopped"),
        (lambda steps: [[*steps[0][:4], ["AAAA", 0, 0]]], "another prompt"),
        (lambda steps: [[steps[0][0], 9, *steps[0][2:]]], "other events"),
        (lambda steps: [[[-1], 1]], "Expected `int` >= 0"),
    ],
)
def test_a_journal_that_does_not_fit_is_declined_and_harms_nothing(engines, change, cause):
    engine = engines.decodes[0]

    def marks(**transfer):
        body = {
            "prompt": "One, two,",
            "max_tokens": 8,
            "temperature": 0,
            "stream": True,
            "kv_transfer_params": transfer,
        }
        with client.request(f"{engine.url}/v1/completions", body, headers={"X-KVPush-Watch": "journal"}) as response:
            return [line.removeprefix(b":kvpush ").strip() for line in response if line.startswith(b":kvpush ")]

    first_step = json.loads(marks()[1].removeprefix(b"S"))
    assert marks(journal=change([first_step])) == [b"Fdeclined"]
    assert cause in engine.log.read_text()
    assert marks(journal=[first_step])[-1] == marks(resumed_tokens=[10**9])[-1] == b"E"


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_openai_agents_sdk_calls_a_tool_and_its_turns_stay_on_one_engine(stack, engines, two_routers, api):
    registered, served = [], []

    @agents.function_tool
    def register(zone: Literal["north", "south"]) -> str:
        """Registers a bird."""
        registered.append(zone)
        # The model would ramble on, and the SDK takes an answer that reaches its limit for a failure.
        agent.model_settings = agents.ModelSettings(extra_body={"min_tokens": 4, "logit_bias": {"2": 100}})
        return "Registered."

    async def through_the_next_router(request):
        request.url = request.url.copy_with(port=two_routers[len(served) % 2])

    async def note(response):
        served.append((response.headers["X-KVPush-Engine"], response.headers["X-KVPush-Served"]))

    hooks = {"request": [through_the_next_router], "response": [note]}
    http = openai.DefaultAsyncHttpxClient(event_hooks=hooks, trust_env=False)
    async with openai.AsyncOpenAI(
        base_url="http://127.0.0.1/v1", api_key="none", http_client=http, max_retries=0
    ) as it:
        settings = agents.ModelSettings(tool_choice="register", temperature=0, max_tokens=128)
        agent = agents.Agent("keeper", model=api(Model.REAL.served_name, it), tools=[register], model_settings=settings)
        run = agents.Runner.run_streamed(agent, QUESTION, run_config=agents.RunConfig(tracing_disabled=True))
        assert [event async for event in run.stream_events()]
    assert registered and run.final_output is not None
    assert served == [(served[0][0], "split")] * 2


async def test_streams_whose_engine_is_killed_at_random_tokens_equal_the_unbroken_ones(stack, engines):
    """This one comes last, since it leaves an engine dead."""
    async with cuttable(stack, engines, 99, "--min-remote-prefill-tokens=0") as (router, proxies, cuts):

        async def until(condition, what):
            await asyncio.to_thread(wait_until, condition, what, 120)

        def decodes_in_use():
            return client.request_json(f"{router.url}/health")[Role.DECODE]

        proxies[1].is_open = False
        await until(lambda: decodes_in_use() == 1, "the router to use one decode engine")
        plan_cuts(engines, cuts, "killed", times=1)
        asking = asyncio.create_task(ask_all(router.url, "killed"))
        await until(lambda: cuts.stopped == len(CASES), "every stream to reach its token")
        proxies[1].is_open = True
        await until(lambda: decodes_in_use() == 2, "the router to use both")
        engines.decodes[0].daemon.kill()
        cuts.may_close.set()
        assert_unbroken(engines, await asking)
        assert client.Scrape(router.url).total("kvpush_router_resumed_streams_total") == len(CASES)
    wait_until(
        lambda: not kv_use(engines.prefill.url) and not kv_use(engines.decodes[1].url), "the caches to empty", 10
    )
