"""A decode engine that stands in for prefill pushes the right KV for every cache layout, while it receives KV too."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from kvpush_connector.contract import Role
from kvpush_lab.engines import Model
from kvpush_lab.legs import leg_bodies, open_request
from kvpush_lab.processes import wait_until
from tests.support.asking import computed_tokens, kv_use, preemptions
from tests.support.logprobs import are_equal, ask, ask_unsplit, tiny_prompt
from tests.support.stacks import stack_for

pytestmark = pytest.mark.qualify

LAYOUTS = [(Model.DENSE, 1), (Model.DENSE, 2), (Model.WINDOW, 1), (Model.MAMBA, 1), (Model.MLA, 1), (Model.NGRAM, 1)]
LENGTHS = [*range(14, 66), 127, 128, 129, 700]


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda layout: f"{layout[0].name}-{layout[1]}")
def engines(request):
    model, ranks = request.param
    flags = [f"--tensor-parallel-size={ranks}", "--no-scheduler-reserve-full-isl"]  # admits a prompt that will not fit
    with stack_for(request) as stack:
        prefill = stack.start_engine(Role.PREFILL, model)
        decode, stand_in = (stack.start_engine(Role.DECODE, model, flags=flags) for _ in range(2))
        stack.wait_for_engines()
        yield SimpleNamespace(prefill=prefill.url, decode=decode.url, stand_in=stand_in.url)


@pytest.fixture(autouse=True)
def no_block_leaks(engines):
    yield
    wait_until(lambda: not any(map(kv_use, vars(engines).values())), "the caches to empty", 5)


def is_right(source, target, prompt):
    prefill_leg, decode_leg = leg_bodies(source, prompt)
    with closing(open_request(source, prefill_leg)) as computing:
        answer = ask(target, prompt, kv_transfer_params=decode_leg["kv_transfer_params"])
        computing.getresponse()
    return are_equal(answer, ask_unsplit(source, prompt))


def test_it_pushes_and_receives_at_once(engines):
    computed = computed_tokens(engines.decode)
    links = (engines.stand_in, engines.decode), (engines.prefill, engines.stand_in)
    with ThreadPoolExecutor(6) as pool:
        checks = [(n, pool.submit(is_right, *link, tiny_prompt(n))) for n in LENGTHS for link in links]
    assert [length for length, check in checks if not check.result()] == []
    assert computed_tokens(engines.decode) - computed <= len(LENGTHS)  # the last token of each; the rest was pushed


def test_a_prompt_that_is_preempted_is_pushed_whole_or_not_at_all(engines):
    def outcome(length):
        try:
            return is_right(engines.stand_in, engines.decode, tiny_prompt(length))
        except HTTPError:
            return "failed"

    before = preemptions(engines.stand_in)
    with ThreadPoolExecutor(8) as pool:
        hogs = [pool.submit(ask, engines.stand_in, tiny_prompt(560), 200) for _ in range(8)]
        wait_until(lambda: kv_use(engines.stand_in) > 0.7, "streams to fill the stand-in", interval=0.01)
        outcomes = [outcome(length) for length in (1000, 991, 960)]
        for hog in hogs:
            hog.result()
    assert False not in outcomes and True in outcomes
    assert preemptions(engines.stand_in) > before
