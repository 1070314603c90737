"""`kvpush verify` on a sliding-window model whose arithmetic is noisy, as a GPU's is. These engines use UCX."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import aiohttp
import pytest

from kvpush_common.verify.checker import Checker
from kvpush_common.verify.engines import Client, Engine
from kvpush_common.verify.revisions import how_answers_differ
from kvpush_connector.contract import Role
from kvpush_connector.payload import install_payload
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from kvpush_lab.stack import KVPUSH
from kvpush_operator.api.profiles import Backend
from kvpush_operator.runtime.check_round import LONGEST_PROMPT
from tests.support.asking import kv_use
from tests.support.logprobs import ask, tiny_prompt
from tests.support.stacks import stack_for

WINDOW, BLOCK = 32, 16
THE_FIX = "if any(stock.blocks_per_sw) and not stock._prefill_backoff():"


@pytest.fixture(scope="module")
def engines(request):
    with stack_for(request, Backend.UCX) as stack:
        stack.engine_variables["KVPUSH_LAB_NOISE"] = "0.004"  # the rounding of bfloat16
        fixed = [stack.start_engine(role, Model.WINDOW) for role in Role]
        stack.wait_for_engines()
        yield SimpleNamespace(stack=stack, fixed=fixed)
        started = [engine for role in Role for engine in stack.engines[role]]
        wait_until(lambda: not any(kv_use(engine.url) for engine in started), "every cache to empty", 5)


@pytest.fixture(scope="module")
def unfixed(engines):
    stack = engines.stack
    stack.launcher = install_payload(stack.folder / "without-the-fix")
    (core,) = stack.launcher.parent.rglob("vllm_adapter/core.py")
    assert THE_FIX in core.read_text()
    core.write_text(core.read_text().replace(THE_FIX, "if False:"))
    unfixed = [stack.start_engine(role, Model.WINDOW) for role in Role]
    stack.wait_for_engines()
    return unfixed


def verify(prefill, *decodes):
    command = [KVPUSH, "verify", f"--prefill={prefill.url}", *(f"--decode={each.url}" for each in decodes)]
    done = subprocess.run([*command, "-o", "json"], capture_output=True)
    return done.returncode, {pair["decode"]: pair for pair in json.loads(done.stdout)["pairs"]}


def test_it_passes_under_noise_beside_other_requests_and_reports_the_link(engines):
    url = engines.stack.start_router("--min-remote-prefill-tokens=0", engines=engines.fixed).url
    with ThreadPoolExecutor(1) as pool:
        verifying, served = pool.submit(verify, *engines.fixed), set()
        while not verifying.done():
            served.add(ask(url, tiny_prompt(150)).served)
    engines.stack.servers[-1].daemon.kill()
    status, pairs = verifying.result()
    (pair,) = pairs.values()
    assert (status, pair["fault"], pair["backend"], served) == (0, None, "UCX", {"split"})
    assert min(pair["noise"], pair["difference"]) > 0.005
    assert pair["bytesPerSecond"] > 0 and pair["fixedSeconds"] >= 0
    assert {BLOCK, WINDOW + 1, 128, 129} <= set(pair["lengths"])


@pytest.mark.parametrize("times", [1, pytest.param(30, marks=pytest.mark.qualify)])
async def test_noise_fails_neither_check_of_a_rollout(engines, times):
    async with aiohttp.ClientSession() as session:
        pair = [await Engine.identify(Client(each.url, each.url, session)) for each in engines.fixed]
        for _ in range(times):
            assert await how_answers_differ(*pair) is None
            assert (await Checker(LONGEST_PROMPT, is_short=True).check(*pair)).fault is None


@pytest.mark.qualify
async def test_the_short_check_of_a_rollout_catches_the_sliding_window_fault_too(unfixed):
    async with aiohttp.ClientSession() as session:
        pair = [await Engine.identify(Client(each.url, each.url, session)) for each in unfixed]
        assert (await Checker(LONGEST_PROMPT, is_short=True).check(*pair)).is_wrong


@pytest.mark.qualify
def test_it_catches_the_sliding_window_fault_when_the_fix_is_taken_out(unfixed):
    status, pairs = verify(*unfixed)
    (pair,) = pairs.values()
    assert status == 1 and "wrong for prompts of" in pair["fault"]
    assert len({length % BLOCK for length in pair["wrongLengths"]}) == 1
    assert min(pair["wrongLengths"]) > WINDOW


@pytest.mark.qualify
def test_a_pair_whose_handoffs_fail_is_named_and_the_others_are_still_checked(engines, unfixed):
    status, pairs = verify(*engines.fixed, unfixed[1])
    assert (status, pairs[engines.fixed[1].url]["passed"]) == (1, True)
    assert "The handoff of 8 tokens failed" in pairs[unfixed[1].url]["fault"]


NO_WINDOW = ["--disable-sliding-window", f"--max-model-len={WINDOW}"]  # vLLM then allows no longer prompt
TP2 = ["--tensor-parallel-size=2"]
NGRAM = f"--speculative-config={json.dumps({'method': 'ngram', 'num_speculative_tokens': 3, 'prompt_lookup_max': 2})}"


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (Model.MAMBA_ONE_GROUP, TP2, "Mamba groups (1)"),
        (Model.ONE_KV_HEAD, TP2, "heads"),
        (Model.MAMBA, [NGRAM], "num_speculative_tokens is 0"),
        (Model.DENSE, ["--enable-lora"], "--enable-lora is off, and decode's is on"),
        (Model.WINDOW, NO_WINDOW, "sliding window is 32 tokens, and decode's is off"),
    ],
    ids=["one Mamba group", "one KV head", "Mamba with drafts on decode", "LoRA on decode", "no window on decode"],
)
@pytest.mark.qualify
def test_engines_that_cannot_pair_are_refused_before_any_handoff(request, model, flags, words):
    with stack_for(request) as stack:
        prefill = stack.start_engine(Role.PREFILL, model)
        decode = stack.start_engine(Role.DECODE, model, flags=flags)
        stack.wait_for_engines()
        status, pairs = verify(prefill, decode)
    assert (status, words in pairs[decode.url]["fault"], pairs[decode.url]["lengths"]) == (1, True, [])
