"""Two routers with objectives, in front of one paced engine of each role. Streamed chats come in bursts."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.bench.contest import ENGINE_FLAGS, MODEL
from kvpush_lab.bench.replay import replay
from kvpush_lab.goodput import Objectives
from kvpush_lab.processes import wait_until
from kvpush_lab.scenarios.load import End
from kvpush_lab.traces import TracedRequest

BURST = [TracedRequest(n / 20, 2500, 12) for n in range(10)]  # over five seconds' work for one engine


def load(engine):
    return client.request_json(f"{engine.url}/kvpush/identity?load")["load"]


def work(engine):
    return [load(engine)[name] for name in ("prompt_tokens", "coming_streams", "streams")]


@pytest.fixture(scope="module")
def fleet(stack):
    prefill, decode = (stack.start_engine(role, MODEL, flags=ENGINE_FLAGS) for role in Role)
    stack.wait_for_engines()
    urls = [stack.start_router(*Objectives().router_flags).url for _ in range(2)]
    expected = [each.answer.text for each in replay(BURST, [prefill.url, decode.url])]
    return SimpleNamespace(prefill=prefill, decode=decode, urls=urls, expected=expected)


def test_engines_report_what_they_have_done_and_only_when_asked(fleet):
    assert client.request_json(f"{fleet.decode.url}/kvpush/identity")["load"] is None
    before = load(fleet.decode)["totals"]
    (exchange,) = replay([TracedRequest(0, 1000, 20)], [fleet.decode.url])
    wait_until(lambda: work(fleet.decode) == [0, 0, 0], "the request to end", 5)
    after = load(fleet.decode)
    added = {name: after["totals"][name] - before[name] for name in ("prompt_tokens", "answer_tokens", "answers")}
    assert added == {"prompt_tokens": 1000, "answer_tokens": 19, "answers": 1}
    assert exchange.answer.prompt_tokens == 1000
    assert after["step_seconds"] and after["seconds_per_token"]


def test_decode_takes_whole_requests_while_prefill_is_swamped(fleet):
    exchanges = replay(BURST, fleet.urls)
    assert {"split", "local; reason=prefill_busy"} <= {each.served for each in exchanges}
    assert [each.answer.text for each in exchanges] == fleet.expected
    wait_until(lambda: work(fleet.prefill) == work(fleet.decode) == [0, 0, 0], "the reports to be empty", 5)


def test_no_request_is_lost_when_the_engine_that_helps_out_dies(fleet):
    with ThreadPoolExecutor(1) as pool:
        replaying = pool.submit(replay, BURST, fleet.urls)
        wait_until(lambda: load(fleet.decode)["prompt_tokens"], "decode to be given a prompt", 10, interval=0.02)
        fleet.decode.daemon.kill()
    assert [(each.end, each.answer.text) for each in replaying.result()] == [
        (End.COMPLETE, text) for text in fleet.expected
    ]
