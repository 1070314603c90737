"""Split answers equal unsplit ones, for every cache layout, on tiny random models in which one wrong key shows.

`make test` runs the sliding window, on one rank. `make qualify` runs every layout, with preemption, and each
kind of cache at each tensor size.
"""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.engines import ADAPTER, Model
from kvpush_lab.fetch.engine import chosen_vllm
from kvpush_lab.processes import wait_until
from tests.support.asking import computed_tokens, early_tokens, kv_use, preemptions
from tests.support.logprobs import Answer, are_equal, ask, ask_unsplit, tiny_prompt
from tests.support.stacks import stack_for

OTHERS = [Model.MAMBA, Model.DENSE, Model.MOE, Model.MLA, Model.NGRAM, Model.IMAGES, Model.LORA]
KINDS_OF_CACHE = [Model.WINDOW, Model.MAMBA, Model.DENSE, Model.MLA]  # the others' is the dense model's
MODELS = [Model.WINDOW, *(pytest.param(model, marks=pytest.mark.qualify) for model in OTHERS)]
SIZES = ["1to1", *(pytest.param(sizes, marks=pytest.mark.qualify) for sizes in ("1to2", "2to1"))]
# The window is 32 tokens, a block 16 (32 with Mamba), and a chunk 128.
LENGTHS = [*range(1, 101), 127, 128, 129, 130, 255, 256, 257, 700]
PREEMPTS = "--no-scheduler-reserve-full-isl"  # admits a prompt that will not fit


def repeats_another(params):
    """Only the kind of cache decides how KV is split between ranks. `conftest.py` leaves these cases out."""
    return params["pairs"] not in KINDS_OF_CACHE and params.get("pair", "1to1") != "1to1"


@pytest.fixture(scope="module", params=MODELS)
def pairs(request):
    """Starts only the tensor sizes that the chosen tests need."""
    model, calls = request.param, [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    wanted = {call["pair"] for call in calls if call.get("pairs") is model and "pair" in call} | {"1to1"}
    needs = {sizes: list(zip(Role, sizes.split("to"), strict=True)) for sizes in sorted(wanted)}
    with stack_for(request) as stack:
        engines = {
            (role, size): stack.start_engine(role, model, flags=[f"--tensor-parallel-size={size}", PREEMPTS])
            for role, size in sorted({engine for pair in needs.values() for engine in pair})
        }
        stack.wait_for_engines()

        def pair_of(prefill, decode):
            settings = "--min-remote-prefill-tokens=0", "--probes-per-minute=0", "--fallback-policy=Fail"
            router = stack.start_router(*settings, engines=[prefill, decode])
            fields = {"model": ADAPTER} if model is Model.LORA else {}
            return SimpleNamespace(model=model, prefill=prefill.url, decode=decode.url, url=router.url, fields=fields)

        yield {sizes: pair_of(*map(engines.get, pair)) for sizes, pair in needs.items()}


@pytest.fixture(params=SIZES)
def pair(pairs, request):
    pair = pairs[request.param]
    pair.sizes = request.param
    yield pair
    wait_until(lambda: not kv_use(pair.prefill) and not kv_use(pair.decode), "both caches to empty", 5)


def wrong_answers(pair, prompts, max_tokens=6, at_once=6):
    """The lengths of the prompts whose split answer is not the unsplit one."""
    with ThreadPoolExecutor(at_once) as pool:
        split = list(pool.map(partial(ask, pair.url, max_tokens=max_tokens, **pair.fields), prompts))
        expected = list(pool.map(partial(ask_unsplit, pair.prefill, max_tokens=max_tokens, **pair.fields), prompts))
    assert {answer.served for answer in split} == {"split"}
    return [len(prompt) for prompt, *answers in zip(prompts, split, expected, strict=True) if not are_equal(*answers)]


def test_the_labs_kernels_answer_as_transformers_does(pairs):
    pair = pairs["1to1"]
    reference = json.loads(Path(pair.model.source, "reference.json").read_text())
    expected = Answer([f"w{token}" for token in reference["tokens"]], reference["logprobs"], None)
    assert are_equal(ask_unsplit(pair.decode, reference["prompt"], len(expected.words)), expected)


def test_every_length_across_three_blocks_and_past_the_window(pair):
    computed = computed_tokens(pair.decode)
    assert wrong_answers(pair, [tiny_prompt(length) for length in LENGTHS]) == []
    assert computed_tokens(pair.decode) - computed <= len(LENGTHS)  # the last token of each; the rest was pushed


@pytest.mark.parametrize("cached_on", [["prefill"], ["decode"], ["prefill", "decode"]], ids="+".join)
def test_prefix_hits(pair, cached_on):
    def hits():
        scrapes = (client.Scrape(getattr(pair, side)) for side in cached_on)
        return [scrape.total("vllm:prefix_cache_hits_total") for scrape in scrapes]

    before = hits()
    for cached in (64, 65, 95, 192, 200):
        for more in (0, 1, 15, 40, 300):
            prefix = tiny_prompt(cached)
            for side in cached_on:
                ask(getattr(pair, side), prefix, 1, **pair.fields)
            assert wrong_answers(pair, [prefix + tiny_prompt(more)]) == [], f"with {cached} tokens cached"
    assert all(now > then for now, then in zip(hits(), before, strict=True))


def test_a_block_is_few_pieces_and_replicated_kv_is_sent_once(pair):
    """Each token of the MLA model has 2 layers of 48 floats, which both of prefill's ranks hold."""

    def totals():
        scrape = client.Scrape(pair.prefill)
        return scrape.total("vllm:nixl_num_descriptors_sum"), scrape.total("kvpush_push_bytes_total")

    before = totals()
    assert wrong_answers(pair, [tiny_prompt(32)]) == []
    wait_until(lambda: all(now > then for now, then in zip(totals(), before, strict=True)), "the push to be counted", 5)
    descriptors, size = (now - then for now, then in zip(totals(), before, strict=True))
    if pair.model is Model.MLA and pair.sizes == "2to1" and chosen_vllm() not in ("0.34.0", "0.35.0"):
        assert size == 32 * 2 * 48 * 4
    assert pair.model is Model.MAMBA or pair.sizes != "1to1" or descriptors <= (4 if pair.model is Model.WINDOW else 2)


def test_full_attention_is_pushed_while_prefill_runs(pair):
    before = early_tokens(pair.prefill)
    assert wrong_answers(pair, [tiny_prompt(length) for length in (900, 901, 1000)]) == []
    assert early_tokens(pair.prefill) > before


@pytest.mark.qualify
def test_preemption_on_decode(pair):
    before, prompts = preemptions(pair.decode), [tiny_prompt(300 + 7 * number) for number in range(12)]
    assert wrong_answers(pair, prompts, max_tokens=160, at_once=12) == []
    assert preemptions(pair.decode) > before


@pytest.mark.qualify
def test_preemption_on_prefill(pair):
    """Other requests keep prefill's cache nearly full, so vLLM preempts the newest: a prompt that is half pushed."""
    before = preemptions(pair.prefill)
    with ThreadPoolExecutor(8) as pool:
        hogs = [pool.submit(ask, pair.prefill, tiny_prompt(560), 200, **pair.fields) for _ in range(8)]
        wait_until(lambda: kv_use(pair.prefill) > 0.7, "other requests to fill prefill", interval=0.01)
        assert wrong_answers(pair, [tiny_prompt(length) for length in (1000, 991, 960)]) == []
        for hog in hogs:
            hog.result()
    assert preemptions(pair.prefill) > before


def picture(seed):
    pixels = b"P6 48 48 255 " + random.Random(seed).randbytes(48 * 48 * 3)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/x-portable-pixmap;base64,{base64.b64encode(pixels).decode()}"},
    }


def text(tokens):
    return {"type": "text", "text": " ".join(f"w{token}" for token in tiny_prompt(tokens))}


def test_streamed_chat_and_what_is_particular_to_the_model(pair):
    assert wrong_answers(pair, [[text(length)] for length in (14, 45, 61, 300)]) == []
    question = text(40)
    if pair.model is Model.IMAGES:
        # The same words with other pictures; then pictures, of 36 tokens, across the edges of blocks and of a chunk.
        assert not are_equal(*(ask(pair.url, [picture(seed), question]) for seed in (1, 2)))
        prompts = [[picture(seed), question] for seed in (1, 2, 3)]
        prompts += [[text(length), picture(length), text(3), picture(0)] for length in range(90, 130, 3)]
        assert wrong_answers(pair, prompts) == []
    elif pair.model is Model.LORA:
        with_adapter, without = ask(pair.url, [question], **pair.fields), ask(pair.url, [question])
        assert not are_equal(with_adapter, without)
        assert are_equal(without, ask_unsplit(pair.prefill, [question]))
    elif pair.model is Model.NGRAM:
        assert wrong_answers(pair, [[question]], max_tokens=100) == []
        scrape = client.Scrape(pair.decode)
        drafted, accepted = (
            scrape.total(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )
        assert drafted > accepted > 0
