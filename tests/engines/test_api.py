"""A client cannot tell the router from one vLLM. The real model, with the official client libraries."""

import json
import os
import secrets
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client, paths
from kvpush_lab.engines import Model, engine_environment
from kvpush_lab.fetch.engine import PYTHON
from kvpush_lab.processes import run, wait_until
from tests.support.asking import kv_use, pushes
from tests.support.collector import span_collector
from tests.support.stacks import frozen
from tests.support.vllm_routes import unclassified

MODEL = Model.REAL.served_name
PAGE = "https://chat.example"
QUESTION = [{"role": "user", "content": "Name three colours of the rainbow."}]
SCHEMA = {
    "type": "object",
    "properties": {"zone": {"enum": ["north", "south"]}, "age": {"enum": [1, 2]}},
    "required": ["zone", "age"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "register", "description": "Registers a bird.", "parameters": SCHEMA}}
MAKE_ADAPTER = """
import json, pathlib, sys, torch, safetensors.torch
torch.manual_seed(0)
folder, name = pathlib.Path(sys.argv[1]), "base_model.model.model.layers.{}.self_attn.v_proj.lora_{}.weight"
shapes = {"A": (8, 576), "B": (192, 8)}
weights = {name.format(n, part): torch.randn(shape) * 0.06 for n in range(30) for part, shape in shapes.items()}
safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
(folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))
"""


@pytest.fixture(scope="module")
def urls(stack, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    run(PYTHON, "-c", MAKE_ADAPTER, adapter)
    flags = ["--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    flags += ["--enable-lora", "--lora-dtype=auto", "--lora-modules", f"tuned={adapter}"]
    flags += [f'--allowed-origins=["{PAGE}"]', "--sse-keep-alive-interval=1", "--no-disable-uvicorn-access-log"]
    stack.engine_variables |= {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with span_collector() as (collector, spans):
        flags += [f"--otlp-traces-endpoint={collector}", "--enable-tokenizer-info-endpoint"]
        # With the single write, which no other test on real engines uses.
        engines = [stack.start_engine(role, Model.REAL, flags=flags, push_while_prefilling=False) for role in Role]
        stack.wait_for_engines()
        # A keep-alive would send the headers before they could say how a request was served.
        router = stack.start_router("--min-remote-prefill-tokens=0", "--sse-keep-alive-interval=0")
        prefill, decode = engines
        yield SimpleNamespace(router=router.url, prefill=prefill.url, decode=decode.url, log=router.log, spans=spans)
    wait_until(lambda: not kv_use(prefill.url) and not kv_use(decode.url), "both caches to empty", 5)


def comparable(value):
    """Less what differs between any two calls, and with logprobs rounded past the noise of batch shapes."""
    if isinstance(value, dict):
        varying = ("id", "created", "created_at", "completed_at", "item_id", "call_id", "system_fingerprint")
        return {name: comparable(item) for name, item in value.items() if name not in varying}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def answer(url, path, body, headers=None):
    with client.request(url + path, body, headers=headers) as response:
        return list(client.events(response)) if body.get("stream") else json.load(response), response.headers


def log_line(log, request_id):
    return json.loads(wait_until(lambda: next((s for s in log.open() if request_id in s), None), "the log line", 10))


def joined(events):
    """How tokens are grouped into events depends on timing, so streams are compared by their text and their end."""
    text = "".join(
        each["choices"][0].get("text") or each["choices"][0].get("delta", {}).get("content") or ""
        if each.get("choices")
        else each["delta"]
        if isinstance(each.get("delta"), str)
        else each.get("delta", {}).get("text", "")
        for each in events
    )
    last = [each for each in events if "usage" in each or "response" in each][-1]
    return [text, {name: value for name, value in last.items() if name != "sequence_number"}]  # which counts events


COMPLETION = {"prompt": "The capital of France is", "max_tokens": 6}
CHAT = {"messages": QUESTION, "max_tokens": 6}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
CASES = {
    "token ids and logprobs": ("/v1/completions", COMPLETION | {"prompt": [504, 3575, 282], "logprobs": 2}, True),
    "no limit given": ("/v1/completions", {"prompt": "One, two, three,"}, True),
    "min_tokens, streamed": ("/v1/completions", COMPLETION | USAGE | {"min_tokens": 6}, True),
    "echo": ("/v1/completions", COMPLETION | {"echo": True}, True),
    "lora": ("/v1/completions", COMPLETION | {"model": "tuned"}, True),
    "n": ("/v1/completions", COMPLETION | {"n": 2, "temperature": 0.8, "seed": 1}, False),
    "a list of prompts": ("/v1/completions", COMPLETION | {"prompt": ["One,", "Red,"]}, False),
    "prompt logprobs": ("/v1/completions", COMPLETION | {"echo": True, "logprobs": 1}, False),
    "max_completion_tokens": ("/v1/chat/completions", {"messages": QUESTION, "max_completion_tokens": 6}, True),
    "chat, streamed": ("/v1/chat/completions", CHAT | USAGE, True),
    "a required tool": (
        "/v1/chat/completions",
        CHAT | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 40},
        True,
    ),
    "a named tool": ("/v1/chat/completions", CHAT | {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 24}, True),
    "structured output": (
        "/v1/chat/completions",
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "bird", "schema": SCHEMA}}},
        True,
    ),
    "responses": ("/v1/responses", {"input": "Name a colour.", "max_output_tokens": 6}, True),
    "responses, streamed": ("/v1/responses", {"input": "Name a colour.", "max_output_tokens": 6, "stream": True}, True),
    "messages": ("/v1/messages", CHAT, True),
    "messages, streamed": ("/v1/messages", CHAT | {"stream": True}, True),
    "JSON that only Python accepts": (
        "/v1/chat/completions",
        CHAT | {"user": "id \ud83d", "logit_bias": {"5": float("-inf")}},
        True,
    ),
    "invocations of a chat, streamed": ("/invocations", CHAT | USAGE, True),
    "invocations of a completion": ("/invocations", COMPLETION, True),
    "a batch of chats": ("/v1/chat/completions/batch", CHAT | {"messages": [QUESTION, QUESTION]}, False),
    "scoring": ("/generative_scoring", {"query": "Red is", "items": [" warm"], "label_token_ids": [504, 282]}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_the_whole_answer_equals_one_engines(urls, case):
    path, body, splits = CASES[case]
    body = {"model": MODEL, "temperature": 0} | body
    ours, headers = answer(urls.router, path, body | {"cache_salt": f"split {case}"})
    line = log_line(urls.log, headers["X-Request-Id"])
    theirs, _ = answer(urls.prefill, path, body | {"cache_salt": f"alone {case}"})
    assert headers["X-KVPush-Served"] == ("split" if splits else "local; reason=unsplittable")
    if body.get("stream"):
        ours, theirs = joined(ours), joined(theirs)
    assert comparable(ours) == comparable(theirs)
    last = theirs[-1] if body.get("stream") else theirs
    usage = last.get("response", last)["usage"]
    assert line["completion_tokens"] == usage.get("completion_tokens", usage.get("output_tokens"))
    assert line["prompt_tokens"] == usage.get("prompt_tokens", usage.get("input_tokens"))
    assert "tokens_estimated" not in line


def test_the_adapter_changes_the_answer(urls):
    body = COMPLETION | {"temperature": 0, "logprobs": 0}
    base, tuned = (answer(urls.router, "/v1/completions", body | {"model": name})[0] for name in (MODEL, "tuned"))
    assert comparable(base["choices"]) != comparable(tuned["choices"])


def test_cached_tokens_are_what_prefill_had_cached(urls):
    body = {"prompt": list(range(2000, 2150)), "max_tokens": 1}
    usages = [answer(urls.router, "/v1/completions", body)[0]["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {"prompt": "Hello there"}), ("/tokenizer_info", None)])
def test_routes_that_generate_nothing_pass_through(urls, path, body):
    assert client.request_json(urls.router + path, body) == client.request_json(urls.prefill + path, body)


def test_every_route_of_a_running_engine_is_classified(urls):
    assert unclassified(client.request_json(f"{urls.prefill}/openapi.json")["paths"]) == []


def test_a_clients_id_and_trace_lead_to_both_engines(stack, urls):
    request_id, trace_id = secrets.token_hex(8), secrets.token_hex(16)
    own = {"X-Request-Id": request_id, "traceparent": f"00-{trace_id}-{'1' * 16}-01", "Origin": PAGE}
    _, headers = answer(urls.router, "/v1/chat/completions", CHAT | {"user": "x" * 2**20}, own)
    line = log_line(urls.log, request_id)
    assert headers["Access-Control-Allow-Origin"] == PAGE and line["trace_id"] == trace_id
    assert [each.partition(";")[0] for each in headers["Server-Timing"].split(", ")][-2:] == ["transfer", "decode"]
    for (engine,) in stack.engines.values():
        assert f"{request_id!r} is {line['engine_request_id']!r}" in engine.log.read_text()

    def children():
        spans = [span for span in urls.spans if span.trace_id.hex() == trace_id]
        ours = [span.span_id for span in spans if span.name == "POST /v1/chat/completions"]
        return [span.name for span in spans if span.parent_span_id in ours]

    wait_until(lambda: children().count("llm_request") == 2 and "prefill" in children(), "the joined spans", 30)


@pytest.fixture(scope="module")
def tenants_router(stack, urls, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    for tenant in "ab":
        (keys / tenant).write_text(tenant)
    router = stack.start_router("--min-remote-prefill-tokens=0", f"--tenant-keys={keys}")
    yield router.url
    router.daemon.kill()


LONG = "The lighthouse keeper counted the ships that passed. " * 16


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": LONG}),
        ("/v1/responses", {"input": f"1 {LONG}", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": f"2 {LONG}"}]}),
        ("/invocations", {"messages": [{"role": "user", "content": f"3 {LONG}"}]}),
        ("/v1/chat/completions/batch", {"messages": [[{"role": "user", "content": f"4 {LONG}"}]]}),
        ("/generative_scoring", {"query": f"5 {LONG}", "items": [" no"], "label_token_ids": [504]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_isolated_tenant_hits_its_own_cache_and_no_others(urls, tenants_router, path, body):
    def hits():
        return sum(client.Scrape(url).total("vllm:prefix_cache_hits_total") for url in (urls.prefill, urls.decode))

    def is_hit(tenant):
        before = hits()
        answer(tenants_router, path, {"model": MODEL, "max_tokens": 1} | body, {"X-Api-Key": tenant})
        return hits() > before

    assert [is_hit(tenant) for tenant in "aba"] == [False, False, True]


def test_the_engines_keep_alives_come_through_while_prefill_is_still_at_work(stack, tenants_router):
    with frozen(stack.engines[Role.PREFILL][0]):
        response = client.request(f"{tenants_router}/v1/chat/completions", CHAT | USAGE, headers={"X-Api-Key": "a"})
        assert response.readline() == b": keep-alive\n"
    with response:
        assert list(client.events(response))[-1]["usage"]["completion_tokens"] == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the library has deprecated its completions call
def test_the_openai_client(urls):
    with openai.OpenAI(base_url=f"{urls.router}/v1", api_key="none", max_retries=0) as api:
        assert {model.id for model in api.models.list()} == {MODEL, "tuned"}
        assert api.models.retrieve(MODEL).id == MODEL
        chunks = list(api.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=4, stream=True))
        assert chunks[-1].choices[0].finish_reason == "length"
        first = api.responses.create(model=MODEL, input="Say hello.", max_output_tokens=4)
        assert api.responses.retrieve(first.id).output_text == first.output_text
        follow_up = api.responses.create(
            model=MODEL, input="Again.", max_output_tokens=4, previous_response_id=first.id
        )
        assert follow_up.usage.input_tokens > first.usage.input_tokens
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            api.completions.create(model="another", prompt="Hi")
        with pytest.raises(openai.BadRequestError, match="temperature"):
            api.completions.create(model=MODEL, prompt="Hi", temperature=-1, stream=True)


def test_the_anthropic_client(urls):
    with anthropic.Anthropic(base_url=urls.router, api_key="none", max_retries=0) as api:
        with api.messages.stream(model=MODEL, messages=QUESTION, max_tokens=4) as stream:
            message = stream.get_final_message()
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 4)
        assert api.messages.count_tokens(model=MODEL, messages=QUESTION).input_tokens > 5


@pytest.mark.qualify
def test_vllm_bench_serve(urls, tmp_path):
    before = pushes(urls.prefill)
    command = [PYTHON.with_name("vllm"), "bench", "serve", "--base-url", urls.router, "--model", MODEL]
    command += ["--dataset-name=random", "--random-input-len=48", "--random-output-len=4", "--num-prompts=6"]
    env = engine_environment("lo") | {"HF_HOME": str(paths.MODELS), "HOME": str(tmp_path), "PATH": os.defpath}
    run(*command, "--save-result", "--result-filename", tmp_path / "result.json", env=env)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (6, 24)
    assert pushes(urls.prefill) >= before + 6
