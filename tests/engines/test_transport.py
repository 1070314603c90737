"""1P3D on LIBFABRIC, with a prefill engine that is slow and has a drafter. The tests that break things come last."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.engines import Model, default_backend
from kvpush_lab.legs import leg_bodies, open_request, time_handoff
from kvpush_lab.processes import wait_until
from kvpush_operator.api.profiles import Backend
from tests.support.asking import complete, fresh_prompt, identity, kv_use, outcomes, pushes, quarantined, unsplit
from tests.support.stacks import frozen, stack_for

# A full step of 2,048 tokens takes 10 s, and each step's last layer is ready only 100 ms after its output.
SLOW_WITH_A_DRAFTER = f"--hf-overrides={json.dumps({'pace_token_ms': 5, 'pace_draft_ms': 100})}"


@pytest.fixture(scope="module")
def rig(request):
    if default_backend() is not Backend.LIBFABRIC:
        pytest.skip("these faults are LIBFABRIC's")
    with stack_for(request) as stack:
        prefill = stack.start_engine(Role.PREFILL, Model.PACED_LONG, flags=[SLOW_WITH_A_DRAFTER, "--disable-log-stats"])
        good, other, silent = (stack.start_engine(Role.DECODE, Model.PACED_LONG) for _ in range(3))
        stack.wait_for_engines()
        settings = "--min-remote-prefill-tokens=0", "--probes-per-minute=0", "--fallback-policy=Fail"
        router = stack.start_router(*settings, engines=[prefill, good])
        yield SimpleNamespace(stack=stack, prefill=prefill, good=good, other=other, silent=silent, router=router)


def assert_serves(rig, tokens=70):
    prompt = fresh_prompt(tokens)
    assert complete(rig.router.url, prompt, stream=True) == (unsplit(rig.good.url, prompt), "split")


def works(rig, decode, timeout=20):
    return time_handoff(rig.prefill.url, decode.url, fresh_prompt(4), timeout) is not None


def count(engine, name, **labels):
    return client.Scrape(engine.url).total(name, **labels)


@contextmanager
def link_down(rig, engine):
    switch = rig.stack.link_switch(engine.name)
    switch.touch()
    try:
        yield
    finally:
        switch.unlink()


def test_kv_is_pushed_only_when_the_drafter_has_finished_it(rig):
    for tokens in (1, 64, 65, 200):
        assert_serves(rig, tokens)


@pytest.mark.qualify
def test_a_handoff_outlasts_prefill_steps_of_ten_seconds(rig):
    assert_serves(rig, 2 * 2048)


def test_pushes_are_counted_under_disable_log_stats(rig):
    before = pushes(rig.prefill.url)
    assert_serves(rig)
    wait_until(lambda: pushes(rig.prefill.url) == before + 1, "prefill to count it", 5)


def test_a_compile_that_silences_the_core_of_a_one_rank_engine_loses_no_request(rig):
    """Such an engine's rank runs in its core's process, and the compiler's caller holds Python's lock."""
    rig.stack.stall_next_step(rig.good.name, "nvcc", 12)  # longer than a router waits for a silent engine
    assert_serves(rig)
    assert count(rig.router, "kvpush_router_resumed_streams_total") == 0


def test_a_stream_whose_write_fails_after_its_first_token_goes_on_unseen(rig):
    router = rig.stack.start_router("--min-remote-prefill-tokens=0", engines=[rig.prefill, rig.good])
    prompt = fresh_prompt(70)
    with link_down(rig, rig.prefill):
        assert complete(router.url, prompt, stream=True) == (unsplit(rig.good.url, prompt), "split")
    assert count(router, "kvpush_router_resumed_streams_total", cause="handoff") == 1
    router.daemon.kill()
    wait_until(lambda: works(rig, rig.good), "the pair to work", 60)


def test_a_handshake_that_the_fabric_lost_holds_up_no_other_pair_and_is_made_again(rig):
    with link_down(rig, rig.other):
        assert not works(rig, rig.other)
    assert outcomes(rig.other.url, "unreachable") == 1
    assert_serves(rig)  # NIXL is waiting for that handshake, and will be for a minute
    wait_until(lambda: works(rig, rig.other), "the pair to work", 30)


def test_a_decode_engine_that_never_answers_a_first_write_holds_up_no_other_and_works_once_it_does(rig):
    """Twenty writes to it would pass the 16 that EFA holds, and stop NIXL's only thread."""
    (switch := rig.stack.no_answers_switch(rig.prefill.name)).touch()
    try:
        with ThreadPoolExecutor(20) as pool:
            to_silent = [pool.submit(works, rig, rig.silent) for _ in range(20)]
            wait_until(lambda: kv_use(rig.prefill.url) and count(rig.silent, "kvpush_peer_slots_used"), "them to start")
            assert_serves(rig)
            assert not all(each.done() for each in to_silent)
            assert not any(each.result() for each in to_silent)
        assert_serves(rig)
        assert quarantined(rig.prefill.url) == quarantined(rig.silent.url) == 0
    finally:
        switch.unlink()
    wait_until(lambda: works(rig, rig.silent), "the pair to work", 30)


@contextmanager
def handoff_under_way(rig, decode):
    """Decode has registered its blocks, and the write will start a second later."""
    prefill_leg, decode_leg = leg_bodies(rig.prefill.url, fresh_prompt(300))
    handoff = decode_leg["kv_transfer_params"]["handoff_id"]
    with closing(open_request(decode.url, decode_leg)) as waiting:
        progress = f"{decode.url}/kvpush/progress/{handoff}"
        wait_until(lambda: client.request_json(progress) == "waiting", "decode to be ready", interval=0.01)
        with closing(open_request(rig.prefill.url, prefill_leg)):
            # Decode registers at prefill's offer, which goes out as prefill takes the request in.
            progress = f"{rig.prefill.url}/kvpush/progress/{handoff}"
            wait_until(lambda: client.request_json(progress) == "prefilling", "prefill to begin", interval=0.01)
            assert client.request_json(f"{decode.url}/kvpush/progress/{handoff}") == "waiting"
            yield waiting


def test_a_write_to_a_frozen_peer_keeps_its_blocks_holds_up_no_other_and_lands_when_it_thaws(rig):
    with handoff_under_way(rig, rig.other) as waiting:
        with frozen(rig.other):
            wait_until(lambda: quarantined(rig.prefill.url) == 5, "the write to stall")
            assert_serves(rig)
        assert waiting.getresponse().status == 200
    wait_until(lambda: not quarantined(rig.prefill.url) and not kv_use(rig.prefill.url), "prefill to let go")


@pytest.mark.qualify
def test_after_50_failed_writes_beside_a_killed_peer_the_pair_works_with_no_new_handshake(rig):
    def failures():
        return count(rig.prefill, "kvpush_push_failures_total", peer=rig.good.name)

    assert works(rig, rig.good) and works(rig, rig.other)  # so each pair has had its first handshake
    slots = [count(engine, "kvpush_peer_slots_used") for engine in (rig.prefill, rig.good)]
    with handoff_under_way(rig, rig.other):
        rig.other.daemon.kill()
        assert_serves(rig)
    with link_down(rig, rig.prefill):
        wait_until(
            lambda: not works(rig, rig.good, timeout=7) and failures() >= 50, "50 writes to fail", 200, interval=0
        )
    wait_until(lambda: works(rig, rig.good), "the pair to work", 60)
    assert_serves(rig, 300)
    assert [count(engine, "kvpush_peer_slots_used") for engine in (rig.prefill, rig.good)] == slots
    assert identity(rig.prefill)["problem"] is None
