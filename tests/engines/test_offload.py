"""vLLM's CPU tier beside the handoff. The lab stands in for the worker that copies, and makes each copy take 0.8 s."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client, legs
from kvpush_lab.engines import Model
from kvpush_lab.fetch.engine import chosen_vllm
from kvpush_lab.processes import wait_until
from tests.support.asking import computed_tokens, first_tokens, kv_use, pushes
from tests.support.logprobs import are_equal, ask, ask_unsplit, tiny_prompt
from tests.support.stacks import stack_for

CACHE_TOKENS = 160 * 16
OTHERS = [pytest.param(model, marks=pytest.mark.qualify) for model in (Model.MLA, Model.WINDOW)]


@pytest.fixture(scope="module", params=[Model.DENSE, *OTHERS])
def engines(request):
    with stack_for(request) as stack:
        prefill, decode = (stack.start_engine(role, request.param, offload_bytes=2**26) for role in Role)
        stack.wait_for_engines()
        router = stack.start_router("--min-remote-prefill-tokens=0", "--probes-per-minute=0")
        yield SimpleNamespace(model=request.param, prefill=prefill.url, decode=decode.url, url=router.url)


@pytest.fixture
def pair(engines):
    yield engines
    wait_until(lambda: not kv_use(engines.prefill) and not kv_use(engines.decode), "both caches to empty", 5)


def evict_everything(pair):
    for _ in range(CACHE_TOKENS // 900 + 2):
        ask(pair.url, tiny_prompt(900), 1)


def loaded_tokens(url):
    return client.Scrape(url).total("vllm:external_prefix_cache_hits_total")


def test_an_evicted_prompt_is_loaded_and_pushed_and_its_answer_is_unchanged(pair):
    prompts = [tiny_prompt(length) for length in (400, 655, 1000)]
    first = [ask(pair.url, prompt) for prompt in prompts]
    evict_everything(pair)
    computed, loaded, pushed = computed_tokens(pair.prefill), loaded_tokens(pair.prefill), pushes(pair.prefill)
    again = [ask(pair.url, prompt) for prompt in prompts]
    computed, total = computed_tokens(pair.prefill) - computed, sum(map(len, prompts))
    print(f"prefill computed {computed:.0f} of {total} tokens again")
    assert computed < 0.1 * total
    assert loaded_tokens(pair.prefill) - loaded > 0.9 * total  # so they had been evicted
    assert {answer.served for answer in again} == {"split"}
    wait_until(lambda: pushes(pair.prefill) >= pushed + len(prompts), "the pushes to be counted", 5)
    assert all(map(are_equal, again, first))
    assert all(map(are_equal, again, (ask_unsplit(pair.prefill, prompt) for prompt in prompts)))


def test_no_write_lands_in_a_block_that_is_being_stored_or_loaded(pair):
    """Each cache holds two of these prompts, so blocks are reused at once. A spoilt copy shows when it is loaded."""
    prompts = [tiny_prompt(length) for length in (960, 961, 976, 990, 992, 1000, 1007, 1008)]
    with ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(partial(ask_unsplit, pair.prefill, max_tokens=2), prompts))
        computed = computed_tokens(pair.decode)
        for url in (pair.url, pair.url, pair.decode, pair.prefill):
            assert all(map(are_equal, pool.map(partial(ask, url, max_tokens=2), prompts), expected))
    # Alone, decode used its own tier. A repeated prompt of whole blocks computes its last block again, which takes a
    # window that begins a block earlier. After a handoff on vLLM 0.34, decode's tier lacks that one, and so misses.
    lacks_a_block = pair.model is Model.WINDOW and chosen_vllm() == "0.34.0"
    missed = sum(len(prompt) for prompt in prompts if lacks_a_block and len(prompt) % 16 == 0)
    assert computed_tokens(pair.decode) - computed - missed < 0.1 * (sum(map(len, prompts)) - missed)


def test_an_idle_decode_engine_offers_no_block_before_it_has_been_stored(pair):
    """One request at a time, so the step that gives a block away has no forward pass to wait for the copy."""
    prompts = [tiny_prompt(1000) for _ in range(4)]
    split = [ask(pair.url, prompt, 2) for prompt in prompts]
    loaded = loaded_tokens(pair.decode)
    alone = [ask(pair.decode, prompt, 2) for prompt in prompts]
    assert loaded_tokens(pair.decode) > loaded and all(map(are_equal, alone, split))


def test_blocks_whose_kv_never_came_are_not_stored(pair):
    prompt = tiny_prompt(500)
    with closing(legs.open_request(pair.decode, legs.leg_bodies(pair.prefill, prompt)[1])):
        wait_until(lambda: kv_use(pair.decode), "the request to wait for its KV")
    wait_until(lambda: not kv_use(pair.decode), "its blocks to be freed")
    evict_everything(pair)
    assert are_equal(ask(pair.decode, prompt), ask_unsplit(pair.prefill, prompt))


def test_an_answer_starts_from_prefills_token_also_when_that_needs_a_new_block(pair):
    def text(url, prompt, **more):
        body = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "ignore_eos": True, **more}
        return client.request_json(f"{url}/v1/completions", body)["choices"][0]["text"]

    prompts, before = [tiny_prompt(length) for length in (320, 321, 960, 976)], first_tokens(pair.decode)
    expected = [text(pair.prefill, prompt, cache_salt="unsplit") for prompt in prompts]
    for url in (pair.url, pair.decode):
        assert [text(url, prompt) for prompt in prompts] == expected
        evict_everything(pair)
    assert first_tokens(pair.decode) > before or pair.model is Model.WINDOW  # which leaves the last token to decode
