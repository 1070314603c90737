"""Split answers equal unsplit ones on vLLM's GPU runner, through a real router, scheduler, connector and NIXL.

The interpreter is slow, so `make test` runs only a few dense tests. `make qualify` and `make test-gpu` run all.
"""

import asyncio
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.gpu.engines import CHUNK_TOKENS, Case
from kvpush_lab.gpu.machine import Device
from kvpush_lab.legs import moved_from
from kvpush_lab.processes import wait_until
from tests.gpu_runner.answers import ask, ask_split, ask_unsplit, difference, question, tolerance
from tests.support import logprobs
from tests.support.asking import computed_tokens, early_tokens, first_tokens, identity, kv_use, moved_tokens
from tests.support.cutting_proxy import Cuts, cutting_proxy

RUNNER = "vllm.v1.worker.gpu"
SEVERAL_CHUNKS = 2 * CHUNK_TOKENS + 22
# A GPU needs a long prompt to be still at work when decode asks for the KV.
LONG_PROMPT = {Device.INTERPRETER: 3 * CHUNK_TOKENS + 9, Device.CUDA: 4000}
MOVES_UNDER_WAY = {Device.INTERPRETER: 1, Device.CUDA: 10}


def cases(*chosen, quick=(Case.DENSE,)):
    """Runs a test for these cases, or for all. Those that are not `quick` are left to `make qualify`."""

    def mark(test):
        params = [pytest.param(case, marks=() if case in quick else pytest.mark.qualify) for case in chosen or Case]
        return pytest.mark.parametrize("engines", params, indirect=True, scope="module")(test)

    return mark


@pytest.fixture
def assert_equal(engines, record_property):
    def check(answer, expected):
        found = difference(answer, expected)
        record_property("difference", f"{found:.1g}")
        assert found <= tolerance(engines.model), f"{answer} is not {expected}"

    return check


@contextmanager
def receiving(decode, *lengths):
    """Checks that decode gets the KV of prompts of these lengths, and computes at most the last token of each."""

    def counts():
        return client.Scrape(decode.url).total("vllm:external_prefix_cache_hits_total"), computed_tokens(decode.url)

    before = counts()
    yield
    received, computed = (now - then for now, then in zip(counts(), before, strict=True))
    assert computed <= len(lengths), "decode computed the prompt"
    assert received >= sum(lengths) - len(lengths)  # a resumed stream shows only in this count


def resumed_streams(router):
    return client.Scrape(router.url).total("kvpush_router_resumed_streams_total")


@cases()
def test_it_is_the_gpu_runner(engines, record_property):
    model = engines.model
    expected = {
        "runner": f"{RUNNER}.model_runner.GPUModelRunner",
        "sampler": f"{RUNNER}.sample.sampler.Sampler",
        "speculator": f"{RUNNER}.spec_decode.eagle.speculator.EagleSpeculator" if model.case is Case.EAGLE else None,
        "device": "cuda" if model.device is Device.CUDA else "cpu",
        "cache_dtype": "fp8" if model.case is Case.FP8 else "auto",
        "async_scheduling": True,
    }
    for engine in engines.prefill, engines.decode:
        (found,) = client.request_json(f"{engine.url}/collective_rpc", {"method": "describe_runner"})["results"]
        assert {name: found[name] for name in expected} == expected
        assert ("GDN_ATTN" in found["attention"]) == (model.case is Case.LINEAR)
        assert "TRITON_ATTN" in found["attention"] or model.device is Device.CUDA
    record_property("attention", " and ".join(found["attention"]))
    for name in "layout", "block_size":
        record_property(name, found[name])


@cases(Case.DENSE, Case.LINEAR, quick=())
def test_one_engine_answers_as_transformers_does(engines):
    reference = json.loads(Path(engines.model.source, "reference.json").read_text())
    answer = logprobs.ask_unsplit(engines.decode.url, reference["prompt"], 4)
    assert answer.logprobs == pytest.approx(reference["logprobs"][:4], abs=tolerance(engines.model))


@cases()
def test_split_equals_unsplit(engines, assert_equal):
    """Two prompts at once. One ends within a block, and the other at the edge of a block and of a chunk."""
    lengths = SEVERAL_CHUNKS, 2 * CHUNK_TOKENS
    texts = [question(length) for length in lengths]
    with ThreadPoolExecutor() as pool, receiving(engines.decode, *lengths):
        split = [pool.submit(ask_split, engines.router, text, 4) for text in texts]
        unsplit = [pool.submit(ask_unsplit, engines.prefill, text, 4) for text in texts]
        for answer, expected in zip(split, unsplit, strict=True):
            assert_equal(answer.result(), expected.result())


@cases(Case.DENSE, Case.FP8)
def test_a_plain_answer_starts_from_prefills_token(engines, assert_equal):
    """With logprobs, a drafter or linear attention, decode samples the first token itself."""
    text, before = question(SEVERAL_CHUNKS), first_tokens(engines.decode.url)
    with receiving(engines.decode, SEVERAL_CHUNKS):
        answer = ask_split(engines.router, text, 6, has_logprobs=False)
    assert_equal(answer, ask_unsplit(engines.prefill, text, 6))
    assert first_tokens(engines.decode.url) == before + 1
    assert not resumed_streams(engines.router), "the handoff failed after that token"


@cases(Case.DENSE, Case.FP8, Case.LINEAR)
def test_kv_is_pushed_while_prefill_runs(engines, assert_equal):
    length, before = LONG_PROMPT[engines.model.device], early_tokens(engines.prefill.url)
    text = question(length)
    with receiving(engines.decode, length):
        answer = ask_split(engines.router, text, 2)
    assert_equal(answer, ask_unsplit(engines.prefill, text, 2))
    assert early_tokens(engines.prefill.url) > before


def drafts(engine):
    scrape = client.Scrape(engine.url)
    return [scrape.total(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]


def with_drafts(engine, asking):
    """Returns the answer, and how many tokens were drafted and accepted for it."""
    before, answer = drafts(engine), asking()
    return answer, *(now - then for now, then in zip(drafts(engine), before, strict=True))


@cases(Case.EAGLE)
def test_the_drafters_kv_is_pushed_while_prefill_runs(engines, assert_equal, record_property):
    """Wrong KV in a drafter changes no answer. It shows only in that the drafts are refused.

    Decode counts more drafts than one engine does, because vLLM pads its first step with some that it always refuses.
    """
    length, before = LONG_PROMPT[engines.model.device], early_tokens(engines.prefill.url)
    text = question(length)
    with receiving(engines.decode, length):
        answer, drafted, accepted = with_drafts(engines.decode, lambda: ask_split(engines.router, text, 10))
    expected, *unsplit = with_drafts(engines.prefill, lambda: ask_unsplit(engines.prefill, text, 10))
    record_property("accepted", f"{accepted:.0f} of {drafted:.0f} split, {unsplit[1]:.0f} of {unsplit[0]:.0f} unsplit")
    assert_equal(answer, expected)
    assert accepted >= drafted / 2 > 0
    if engines.model.dtype == "float32":  # in half precision, a draft may fall on either side of a tie
        assert accepted == unsplit[1]
    assert early_tokens(engines.prefill.url) > before


@cases()
def test_a_cached_prefix_moves_either_way(engines, assert_equal):
    text, moves = question(SEVERAL_CHUNKS), engines.model.case is not Case.LINEAR
    for lender, borrower in itertools.permutations((engines.prefill, engines.decode)):
        assert identity(borrower)["moves_prefixes"] == moves
        expected, before = ask(lender.url, text, 3, salt=lender.name)[0], computed_tokens(borrower.url)
        answer, _ = ask(borrower.url, text, 3, salt=lender.name, kv_transfer_params=moved_from(lender.url))
        assert_equal(answer, expected)
        assert computed_tokens(borrower.url) - before == (SEVERAL_CHUNKS % 16 if moves else SEVERAL_CHUNKS)


@cases(Case.DENSE, Case.FP8, quick=())
def test_a_prefix_moves_while_its_lender_still_computes_it(engines, record_property):
    """vLLM caches a block before the GPU has computed it. To push it so soon would send what the block held before."""
    lender, borrower, length = engines.prefill, engines.decode, LONG_PROMPT[engines.model.device]
    text, params, shares = question(length), moved_from(lender.url), []
    for salt in map(str, range(MOVES_UNDER_WAY[engines.model.device])):
        before = moved_tokens(borrower.url)
        with ThreadPoolExecutor() as pool:
            expected = pool.submit(ask, lender.url, text, 2, salt=salt)
            wait_until(lambda: kv_use(lender.url) or expected.done(), "the lender to begin", interval=0.001)  # noqa: B023
            answer, _ = ask(borrower.url, text, 2, salt=salt, kv_transfer_params=params)
        assert difference(answer, expected.result()[0]) <= tolerance(engines.model)
        shares.append((moved_tokens(borrower.url) - before) / length)
    record_property("moved_shares", f"{min(shares):.2f} to {max(shares):.2f}")
    assert max(shares) > 0
    assert min(filter(None, shares)) < 0.9 or engines.model.device is Device.INTERPRETER, "each came too late to race"


@cases(quick=())
async def test_a_stream_goes_on_when_decode_is_killed(engines, spare, assert_equal):
    """This one comes last, since it leaves an engine dead.

    A proxy holds the stream after three tokens, because a GPU would end the answer before any kill.
    """
    text, cuts = question(SEVERAL_CHUNKS), Cuts(random.Random(0), {"killed": [3]})

    async def until(condition, what):
        await asyncio.to_thread(wait_until, condition, what, 120)

    def decodes_in_use():
        return client.request_json(f"{router.url}/health")[Role.DECODE]

    async with cutting_proxy(engines.decode.url, cuts) as doomed, cutting_proxy(spare.url, cuts) as heir:
        router = await asyncio.to_thread(engines.start_router_for, [doomed.url, heir.url])
        heir.is_open = False
        await until(lambda: decodes_in_use() == 1, "the router to use one decode engine")
        asking = asyncio.create_task(asyncio.to_thread(ask_split, router, text, 8, salt="killed"))
        await until(lambda: cuts.stopped or asking.done(), "the stream to reach its token")
        heir.is_open = True
        await until(lambda: decodes_in_use() == 2, "the router to use both")
        await until(lambda: client.Scrape(router.url).total("kvpush_router_pairs") == 2, "both pairs")
        with receiving(spare, SEVERAL_CHUNKS):
            engines.decode.daemon.kill()
            cuts.may_close.set()
            answer = await asking
    assert_equal(answer, ask_unsplit(engines.prefill, text, 8))
    assert resumed_streams(router) == 1
    wait_until(lambda: not kv_use(engines.prefill.url) and not kv_use(spare.url), "the caches to empty", 10)
