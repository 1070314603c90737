"""Blame, queues, hangs and drains on real vLLM, through two routers. The tests that break engines come last."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.engines import Model
from kvpush_lab.legs import leg_bodies, open_request
from kvpush_lab.processes import wait_until, workers_among
from kvpush_lab.scenarios.apis import Answer, Api
from tests.support.asking import complete, fresh_prompt, identity, kv_use, unsplit

# The longest prompt nearly fills the cache. The worker has a process of its own, as with several GPUs.
FLAGS = ["--max-model-len=8000", "--num-gpu-blocks-override=140", "--distributed-executor-backend=mp"]
FLAGS += ["--shutdown-timeout=3", f"--served-model-name={Model.PACED.served_name}", "--trust-request-chat-template"]
ROUTER_FLAGS = ["--min-remote-prefill-tokens=0", "--handoff-timeout=0.5"]


@pytest.fixture(scope="module")
def fleet(stack):
    prefill, decode = (
        stack.start_engine(role, Model.PACED_LONG, flags=FLAGS, shortest_hang_seconds=3) for role in Role
    )
    stack.wait_for_engines()
    strict, lenient = (stack.start_router(*ROUTER_FLAGS, f"--fallback-policy={policy}") for policy in ("Fail", "Local"))
    return SimpleNamespace(prefill=prefill, decode=decode, strict=strict.url, lenient=lenient.url)


def failed_handoffs(router_url):
    page = client.Scrape(router_url)
    return page.total("kvpush_router_handoffs_total") - page.total("kvpush_router_handoffs_total", outcome="ok")


def read(response):
    answer = Answer()
    for event in client.events(response):
        assert not event.get("error"), event
        answer.add(event)
    return answer.text, answer.output_tokens, len(answer.ids)


@contextmanager
def streaming(url, api, prompt, tokens):
    with client.request(url + api, api.body(prompt, tokens, is_streamed=True)) as response:
        yield response


def unbroken(fleet, api, prompt, tokens):
    with streaming(fleet.prefill.url, api, prompt, tokens) as response:
        return read(response)


def wait_until_paired(fleet):
    for url in (fleet.strict, fleet.lenient):
        wait_until(lambda url=url: client.Scrape(url).total("kvpush_router_pairs"), "the pair to work")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_vllm_answers_with_500_gets_that_answer_and_costs_bystanders_nothing(fleet, stream):
    flaw = {"tools": [{"type": "function"}], "tool_choice": {"type": "function", "function": {"name": "f"}}}
    for _ in range(5):
        with pytest.raises(HTTPError) as refused:
            client.request(fleet.strict + Api.CHAT, Api.CHAT.body("Hello", 4, stream) | flaw)
        assert (refused.value.code, json.load(refused.value)["error"]["type"]) == (500, "InternalServerError")
        assert complete(fleet.strict, fresh_prompt(100))[1] == "split"
    assert failed_handoffs(fleet.strict) == 0


def test_a_request_that_makes_the_two_prompts_differ_blames_no_pair(fleet):
    template = "{% for _ in range(50) %} {{ range(1000) | random }}{% endfor %}"
    with client.request(
        fleet.lenient + Api.CHAT, Api.CHAT.body("Hello", 4, True) | {"chat_template": template}
    ) as response:
        assert (response.headers["X-KVPush-Served"], read(response)[1]) == ("fallback; reason=prompt_mismatch", 4)
    assert failed_handoffs(fleet.lenient) == 0


def test_a_queue_that_others_have_made_is_no_timeout(fleet):
    with ThreadPoolExecutor(4) as pool:
        long_ones = [pool.submit(unsplit, fleet.prefill.url, fresh_prompt(7000), 1) for _ in range(4)]
        wait_until(lambda: client.Scrape(fleet.prefill.url).total("vllm:num_requests_waiting") >= 2, "a queue")
        assert complete(fleet.strict, fresh_prompt(20))[1] == "split"
        assert sum(each.done() for each in long_ones) >= 2
    assert failed_handoffs(fleet.strict) == 0


def test_two_large_prompts_that_reach_the_engines_in_opposite_orders_both_finish(fleet):
    (first_prefill, first_decode), (second_prefill, second_decode) = (
        leg_bodies(fleet.prefill.url, fresh_prompt(6000)) for _ in range(2)
    )
    for leg in (first_prefill, second_prefill):
        leg["kv_transfer_params"]["decode_has_leg"] = True  # as a router does
    legs = [open_request(fleet.decode.url, second_decode, timeout=20)]
    wait_until(lambda: kv_use(fleet.decode.url) > 0.5, "the second to take decode's cache")
    legs += [open_request(fleet.decode.url, first_decode, 20), open_request(fleet.prefill.url, first_prefill, 20)]
    progress = f"{fleet.prefill.url}/kvpush/progress/{first_prefill['kv_transfer_params']['handoff_id']}"
    wait_until(lambda: client.request_json(progress) in ("held_back", "prefilling"), "prefill to have the first")
    legs.append(open_request(fleet.prefill.url, second_prefill, 20))
    for leg in legs:
        with closing(leg):
            assert leg.getresponse().status == 200


def test_prompts_that_fill_decodes_cache_to_the_last_token_still_get_their_second_tokens(fleet):
    """Prefill's token needs a block of its own after each of them, and vLLM preempts nothing for a waiting request."""
    prefill_legs, decode_legs = zip(
        *(leg_bodies(fleet.prefill.url, fresh_prompt(64 * n)) for n in (70, 69)), strict=True
    )
    for leg in decode_legs:
        leg["kv_transfer_params"]["first_token"] = True
    waiting = [open_request(fleet.decode.url, leg | {"max_tokens": 3}, timeout=20) for leg in decode_legs]
    wait_until(lambda: client.Scrape(fleet.decode.url).total("vllm:num_requests_waiting") == 2, "decode to have both")
    waiting += [open_request(fleet.prefill.url, leg, timeout=20) for leg in prefill_legs]
    for leg in waiting:
        with closing(leg):
            assert leg.getresponse().status == 200


def test_an_answer_of_one_token_is_no_evidence_for_the_link(fleet):
    before = client.Scrape(fleet.lenient).total("kvpush_router_handoffs_total")
    for is_streamed in (False, True):
        with client.request(
            fleet.lenient + Api.CHAT, Api.CHAT.body(f"{is_streamed} " * 99, 1, is_streamed)
        ) as response:
            assert (response.headers["X-KVPush-Served"], bool(response.read())) == ("split", True)
    assert client.Scrape(fleet.lenient).total("kvpush_router_handoffs_total") == before


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES, Api.RESPONSES])
def test_a_handoff_that_fails_under_a_stream_is_retried_unseen(stack, fleet, api):
    if stack.backend != "LIBFABRIC":
        pytest.skip("only the lab's libfabric can fail a write")
    prompt, failures = f"{api} " * 100, failed_handoffs(fleet.lenient)
    fallbacks = client.Scrape(fleet.lenient).total("kvpush_router_fallbacks_total")
    wait_until_paired(fleet)
    (switch := stack.link_switch(fleet.prefill.name)).touch()
    try:
        with streaming(fleet.lenient, api, prompt, 4) as response:
            assert read(response) == unbroken(fleet, api, prompt, 4)
    finally:
        switch.unlink()
    assert client.Scrape(fleet.lenient).total("kvpush_router_fallbacks_total") == fallbacks + 1
    assert failed_handoffs(fleet.lenient) == failures + 1


COMPILES = [
    (Role.DECODE, "nvcc", 8),
    (Role.PREFILL, "torch.compile", 8),
    *(pytest.param(role, kind, 60, marks=pytest.mark.qualify) for role in Role for kind in ("nvcc", "torch.compile")),
]


@pytest.mark.parametrize(("role", "kind", "seconds"), COMPILES)
def test_a_step_that_compiles_loses_no_request_and_no_engine(stack, fleet, role, kind, seconds):
    engine, prompt = getattr(fleet, role), f"Compile with {kind} on {role} for {seconds} s. " * 30
    wait_until_paired(fleet)
    before = failed_handoffs(fleet.lenient), resumed_streams(fleet.lenient)

    def answer():
        with streaming(fleet.lenient, Api.CHAT, prompt, 20) as response:
            return read(response), response.headers["X-KVPush-Served"]

    stack.stall_next_step(engine.name, kind, seconds)
    with ThreadPoolExecutor(1) as pool:
        began, answered = time.monotonic(), pool.submit(answer)
        wait_until(lambda: assert_is_well(engine) or answered.done(), "the answer", seconds + 30, interval=0.25)
    assert time.monotonic() - began > seconds
    assert answered.result() == (unbroken(fleet, Api.CHAT, prompt, 20), "split")
    assert (failed_handoffs(fleet.lenient), resumed_streams(fleet.lenient)) == before


def assert_is_well(engine):
    assert identity(engine)["problem"] is None
    client.request(f"{engine.url}/health").close()


def resumed_streams(router_url):
    return client.Scrape(router_url).total("kvpush_router_resumed_streams_total")


def test_a_step_that_only_spins_is_a_hang(stack, fleet):
    expected, before = unbroken(fleet, Api.CHAT, "Spin", 60), resumed_streams(fleet.lenient)
    with streaming(fleet.lenient, Api.CHAT, "Spin", 60) as response:
        stack.stall_next_step(fleet.decode.name, "spin", 10)
        wait_until(lambda: identity(fleet.decode)["is_hung"], "decode to say that it hangs", 8)
        assert read(response) == expected
    assert resumed_streams(fleet.lenient) == before + 1
    wait_until(lambda: not identity(fleet.decode)["problem"], "decode to go on")
    wait_until_paired(fleet)


@pytest.mark.qualify
def test_a_hung_worker_loses_its_stream_and_then_fails_its_health_check(fleet):
    expected, workers = unbroken(fleet, Api.CHAT, "Hang", 60), workers_among(fleet.decode.daemon.processes())
    wait_until_paired(fleet)
    try:
        with streaming(fleet.lenient, Api.CHAT, "Hang", 60) as response:
            os.kill(workers[0], signal.SIGSTOP)
            assert read(response) == expected
        assert identity(fleet.decode)["is_hung"]
        assert complete(fleet.lenient, fresh_prompt(100))[1] == "fallback; reason=no_pair"

        def is_unhealthy():
            try:
                client.request(f"{fleet.decode.url}/health").close()
            except HTTPError as error:
                return b"do not advance" in error.read()

        wait_until(is_unhealthy, "/health to fail", interval=0.5)
    finally:
        os.kill(workers[0], signal.SIGCONT)
    wait_until_paired(fleet)
    wait_until(lambda: not kv_use(fleet.decode.url), "its cache to empty")


def test_a_drain_moves_a_long_stream_and_turns_new_requests_away_unseen(fleet):
    expected = unbroken(fleet, Api.MESSAGES, "Drain", 150)
    prompts = [fresh_prompt(50) for _ in range(5)]
    answers = [unsplit(fleet.prefill.url, prompt) for prompt in prompts]
    with streaming(fleet.lenient, Api.MESSAGES, "Drain", 150) as response:
        assert response.headers["X-KVPush-Engine"] == fleet.decode.name
        os.kill(fleet.decode.daemon.pid, signal.SIGTERM)
        assert [complete(fleet.lenient, prompt, return_token_ids=True)[0] for prompt in prompts] == answers
        assert read(response) == expected
    assert client.Scrape(fleet.lenient).total("kvpush_router_resumed_streams_total", cause="drained") == 1
