"""A cached prefix that is moved between any two engines gives the answer that computing it gives."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.engines import ADAPTER, Model
from kvpush_lab.fetch.engine import chosen_vllm
from kvpush_lab.legs import leg_bodies, moved_from, open_request
from kvpush_lab.processes import wait_until
from tests.support.asking import computed_tokens, identity, kv_use, moved_tokens, quarantined
from tests.support.logprobs import are_equal, ask, ask_unsplit, tiny_prompt
from tests.support.stacks import frozen, stack_for

BLOCK, DRAIN = 16, "--shutdown-timeout=60"
OTHERS = [(model, 1) for model in (Model.WINDOW, Model.MLA, Model.NGRAM, Model.LORA, Model.MAMBA)] + [(Model.DENSE, 2)]
LAYOUTS = [(Model.DENSE, 1), *(pytest.param(each, marks=pytest.mark.qualify) for each in OTHERS)]


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda layout: f"{layout[0].name}-{layout[1]}")
def fleet(request):
    model, ranks = request.param
    with stack_for(request) as stack:
        prefill = stack.start_engine(Role.PREFILL, model)
        first = stack.start_engine(Role.DECODE, model, flags=[DRAIN, f"--tensor-parallel-size={ranks}"])
        second = stack.start_engine(Role.DECODE, model, flags=[DRAIN])
        stack.wait_for_engines()
        engines, more = [prefill, first, second], {"model": ADAPTER} if model is Model.LORA else {}
        named = {"prefill": prefill, "first": first, "second": second, "engines": engines}
        yield SimpleNamespace(stack=stack, model=model, more=more, moves=model is not Model.MAMBA, **named)


@pytest.fixture(autouse=True)
def no_block_leaks(fleet):
    yield
    running = [each.url for each in fleet.engines if each.daemon.process.poll() is None]
    wait_until(lambda: not any(kv_use(url) or quarantined(url) for url in running), "the caches to empty", 40)


def move(fleet, lender, borrower, prompt, **more):
    """Returns how many tokens the borrower computed, having checked its answer."""
    before, more = computed_tokens(borrower.url), fleet.more | more
    answer = ask(borrower.url, prompt, kv_transfer_params=moved_from(lender.url), **more)
    computed = computed_tokens(borrower.url) - before
    assert are_equal(answer, ask_unsplit(lender.url, prompt, **fleet.more))
    return computed


def cached_of(fleet, length):
    """Returns how many of a prompt's tokens its engine has cached."""
    if fleet.model is Model.WINDOW and chosen_vllm() == "0.34.0":
        length -= 1  # that vLLM keeps no window for a block that ends with the prompt's last token
    return length // BLOCK * BLOCK


def test_a_prefix_moves_from_any_engine_to_any_other_unless_it_has_a_state(fleet):
    assert [identity(each)["moves_prefixes"] for each in fleet.engines] == [fleet.moves] * 3
    for (lender, borrower), length in itertools.product(itertools.permutations(fleet.engines, 2), (17, 64, 333)):
        ask(lender.url, start := tiny_prompt(length), 1, **fleet.more)
        expected = length + 40 - cached_of(fleet, length) * fleet.moves
        assert move(fleet, lender, borrower, start + tiny_prompt(40)) == expected, (lender.name, borrower.name, length)


def test_only_what_matches_and_is_missing_moves(fleet):
    start, middle = tiny_prompt(10 * BLOCK), tiny_prompt(10 * BLOCK)
    ask(fleet.first.url, start + middle, 1, **fleet.more)
    assert move(fleet, fleet.first, fleet.second, start + middle + [100], cache_salt="another") == 20 * BLOCK + 1
    assert move(fleet, fleet.first, fleet.second, [1000, *start[1:], *middle]) == 20 * BLOCK
    ask(fleet.second.url, [*start, 100], 1, **fleet.more)
    before = moved_tokens(fleet.second.url)
    computed = move(fleet, fleet.first, fleet.second, start + middle + [100])
    moved, cached = moved_tokens(fleet.second.url) - before, cached_of(fleet, 20 * BLOCK)
    assert (computed, moved) == (20 * BLOCK + 1 - cached, cached - 10 * BLOCK) or not fleet.moves


def test_moves_and_handoffs_go_both_ways_at_once_while_the_lenders_still_compute(fleet):
    def is_right(seed):
        chance, prompt = random.Random(seed), tiny_prompt(100 + 13 * seed)
        lender, borrower = chance.sample(fleet.engines, 2)
        with ThreadPoolExecutor(1) as pool:
            expected = pool.submit(ask, lender.url, prompt, **fleet.more)
            if borrower is fleet.prefill or fleet.more:
                answer = ask(borrower.url, prompt, kv_transfer_params=moved_from(lender.url), **fleet.more)
            else:  # the third engine moves the prefix, computes the rest, and pushes it all on
                (third,) = (each for each in fleet.engines if each not in (lender, borrower))
                prefill_leg, decode_leg = leg_bodies(third.url, prompt)
                prefill_leg["kv_transfer_params"] |= moved_from(lender.url)
                with closing(open_request(third.url, prefill_leg)) as computing:
                    answer = ask(borrower.url, prompt, kv_transfer_params=decode_leg["kv_transfer_params"])
                    computing.getresponse()
        return are_equal(answer, expected.result())

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(is_right, range(24)))


def chat(url, turns, session, max_tokens=4, **more):
    words = random.Random(session).choices([f"w{n}" for n in range(100, 1000)], k=100 * turns)
    texts = [" ".join(words[start : start + 50]) for start in range(0, 100 * turns - 50, 50)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    return client.request(f"{url}/v1/chat/completions", body | more)


def text_of(events):
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)


def engine_for(url, turns, session):
    with chat(url, turns, session) as response:
        text_of(client.events(response))
        return response.headers["X-KVPush-Engine"]


def test_a_router_that_has_just_started_finds_each_session(fleet):
    first = fleet.stack.start_router()
    with ThreadPoolExecutor(3) as pool:
        homes = list(pool.map(lambda session: engine_for(first.url, 2, session), range(2)))
    second = fleet.stack.start_router("--probes-per-minute=0")
    assert [engine_for(second.url, 3, session) for session in range(2)] == homes
    uses = {use: client.Scrape(second.url).total("kvpush_router_cached_tokens_total", use=use) for use in ("reused",)}
    assert uses["reused"] > 2 * 100 or not fleet.moves
    for router in (first, second):
        router.daemon.kill()


def test_a_request_whose_lender_is_frozen_computes_its_prompt(fleet):
    ask(fleet.first.url, prompt := tiny_prompt(200), 1, **fleet.more)
    params, expected = moved_from(fleet.first.url), ask_unsplit(fleet.first.url, prompt, **fleet.more)
    with frozen(fleet.first):
        assert are_equal(ask(fleet.prefill.url, prompt, kv_transfer_params=params, **fleet.more), expected)
    cut_off = client.request_json(f"{fleet.prefill.url}/kvpush/identity?load")["load"]["cut_off_from"]
    assert cut_off == [fleet.first.name] * fleet.moves


def test_an_engine_that_drains_hands_over_its_sessions_and_its_stream(fleet):
    """The first router knows of no heir, and must not undo what the others name."""
    if not fleet.moves:
        return
    leaving, heir = fleet.second, fleet.first
    routers = [fleet.stack.start_router(engines=[leaving])]
    with chat(heir.url, 2, "stream", 600, cache_salt="apart") as response:
        expected = text_of(client.events(response))
    for session in ("x", "y", "stream"):
        engine_for(routers[0].url, 3 - (session == "stream"), session)
    routers += [fleet.stack.start_router(engines=[leaving, heir]) for _ in range(2)]
    with chat(routers[1].url, 2, "stream", 600) as response:
        assert response.headers["X-KVPush-Engine"] == leaving.name
        events = client.events(response)
        begun = text_of(itertools.islice(events, 100))
        before = computed_tokens(heir.url)
        leaving.daemon.process.terminate()
        assert begun + text_of(events) == expected
    assert client.Scrape(routers[1].url).total("kvpush_router_resumed_streams_total", cause="drained") == 1
    use = partial(client.Scrape(routers[1].url).total, "kvpush_router_cached_tokens_total")
    assert use(use="moved") >= 9 * BLOCK and not use(use="recomputed")  # vLLM itself counts neither for a resume
    wait_until(lambda: leaving.daemon.process.poll() is not None, "the engine to end", 20)
    assert [engine_for(routers[2].url, 3, session) for session in "xy"] == [heir.name] * 2
    assert computed_tokens(heir.url) - before <= 3 * 2 * BLOCK
    for router in routers:
        router.daemon.kill()
