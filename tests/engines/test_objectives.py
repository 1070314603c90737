"""Two routers with objectives, in front of paced engines. Streamed chats come in bursts. The last tests kill some."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.bench.contest import ENGINE_FLAGS, MODEL
from kvpush_lab.bench.replay import replay
from kvpush_lab.legs import leg_bodies, open_request, time_handoff
from kvpush_lab.processes import wait_until
from kvpush_lab.scenarios.load import End
from kvpush_lab.stack import ENGINE_START_SECONDS
from tests.support.asking import early_tokens, fresh_prompt, identity, kv_use, pushes, quarantined
from tests.support.stacks import frozen

BURST = [TracedRequest(n / 20, 2500, 12) for n in range(10)]  # over five seconds' work for one engine
STOOD_IN = "split; reason=prefill_busy"


def load(engine):
    return client.request_json(f"{engine.url}/kvpush/identity?load")["load"]


def work(engine):
    return [load(engine)[name] for name in ("prompt_tokens", "coming_streams", "streams")]


@pytest.fixture(scope="module")
def fleet(stack):
    roles = Role.PREFILL, Role.DECODE, Role.DECODE
    prefill, decode, stand_in = (stack.start_engine(role, MODEL, flags=ENGINE_FLAGS) for role in roles)
    stack.wait_for_engines()
    expected = [each.answer.text for each in replay(BURST, [prefill.url, decode.url])]
    return SimpleNamespace(prefill=prefill, decode=decode, stand_in=stand_in, expected=expected)


@pytest.fixture
def urls(stack, fleet):
    """The URLs of two new routers that know one decode engine.

    A router that has seen other tests fill decode with prompts expects more of them, and keeps its streams away.
    """
    return [stack.start_router(*Objectives().router_flags, engines=[fleet.prefill, fleet.decode]).url for _ in range(2)]


@pytest.fixture(scope="module")
def with_stand_in(stack, fleet):
    """The URLs of two routers that know both decode engines."""

    def is_warm(url):
        return client.Scrape(url).total("kvpush_router_probes_total", prefill=fleet.stand_in.name, outcome="ok") == 2

    urls = [stack.start_router(*Objectives().router_flags).url for _ in range(2)]
    wait_until(lambda: all(map(is_warm, urls)), "the stand-in's pair to be probed")
    return urls


def test_a_request_that_goes_first_passes_those_that_wait_and_keeps_its_place_among_its_kind(fleet):
    def ask(name, tokens):
        body = {"prompt": fresh_prompt(tokens), "max_tokens": 1, "kv_transfer_params": {"goes_first": "first" in name}}
        client.request_json(f"{fleet.decode.url}/v1/completions", body)
        ended.append(name)

    ended, names = [], [*"abcde", "first 1", "first 2"]
    with ThreadPoolExecutor(len(names)) as pool:
        for count, name in enumerate(names, 1):
            pool.submit(ask, name, 600 if "first" in name else 4000)
            wait_until(
                lambda count=count: load(fleet.decode)["coming_streams"] + len(ended) >= count, name, interval=0.01
            )
    assert ended.index("first 1") < ended.index("first 2") < ended.index("e") == len(names) - 1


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


def test_decode_takes_whole_requests_while_prefill_is_swamped(fleet, urls):
    exchanges = replay(BURST, urls)
    assert {"split", "local; reason=prefill_busy"} <= {each.served for each in exchanges}
    assert [each.answer.text for each in exchanges] == fleet.expected
    wait_until(lambda: work(fleet.prefill) == work(fleet.decode) == [0, 0, 0], "the reports to be empty", 5)


def test_a_decode_engine_does_prefills_job_while_prefill_is_swamped(fleet, with_stand_in):
    before, exchanges = pushes(fleet.stand_in.url), replay(BURST, with_stand_in)
    stood_in = [each.served for each in exchanges].count(STOOD_IN)
    counted = sum(client.Scrape(url).total("kvpush_router_stand_in_requests_total") for url in with_stand_in)
    assert 0 < stood_in == counted == pushes(fleet.stand_in.url) - before
    assert [each.answer.text for each in exchanges] == fleet.expected
    engines = fleet.prefill, fleet.decode, fleet.stand_in
    wait_until(lambda: not any(kv_use(each.url) for each in engines), "the caches to empty", 5)


@pytest.mark.qualify
def test_a_stand_in_whose_receiver_freezes_in_the_middle_of_its_pushes_stays_well(fleet):
    source, target = fleet.stand_in.url, fleet.decode.url
    assert time_handoff(source, target, fresh_prompt(300))
    pushed, prefill_legs = early_tokens(source), []
    with ExitStack() as open_legs:
        for _ in range(2):  # as many as decode gives room to. They are written on once it has frozen
            prefill_leg, decode_leg = leg_bodies(source, fresh_prompt(3500))
            open_legs.enter_context(closing(open_request(target, decode_leg)))
            prefill_legs.append(prefill_leg)
        wait_until(lambda: kv_use(target) > 0.2, "decode to find room for them all")
        for leg in prefill_legs:
            open_legs.enter_context(closing(open_request(source, leg)))
        wait_until(lambda: early_tokens(source) > pushed + 1000, "the pushes to be under way", interval=0.01)
        with frozen(fleet.decode):
            wait_until(lambda: quarantined(source), "the pushes to stall")
            assert identity(fleet.stand_in)["problem"] is None
            assert time_handoff(fleet.prefill.url, source, fresh_prompt(300))
    wait_until(lambda: not kv_use(source) and not kv_use(target), "the caches to empty", 30)


@pytest.mark.qualify
def test_no_request_or_block_is_lost_when_a_stand_in_dies_in_the_middle_of_a_push(fleet, with_stand_in):
    with ThreadPoolExecutor(1) as pool:
        before, replaying = early_tokens(fleet.stand_in.url), pool.submit(replay, BURST, with_stand_in)
        wait_until(lambda: early_tokens(fleet.stand_in.url) > before, "the stand-in to push a chunk", 10, interval=0.02)
        fleet.stand_in.daemon.kill()
    assert [(each.end, each.answer.text) for each in replaying.result()] == [
        (End.COMPLETE, text) for text in fleet.expected
    ]
    assert quarantined(fleet.decode.url)  # nothing has proved yet that its writes are over
    fleet.stand_in.start()
    wait_until(lambda: not kv_use(fleet.decode.url), "its successor to end the quarantine", ENGINE_START_SECONDS)


def test_no_request_is_lost_when_the_engine_that_helps_out_dies(fleet, urls):
    with ThreadPoolExecutor(1) as pool:
        replaying = pool.submit(replay, BURST, urls)
        wait_until(lambda: load(fleet.decode)["prompt_tokens"], "decode to be given a prompt", 10, interval=0.02)
        fleet.decode.daemon.kill()
    assert [(each.end, each.answer.text) for each in replaying.result()] == [
        (End.COMPLETE, text) for text in fleet.expected
    ]
