"""KVPushConnector on real vLLM and NIXL, with the paced model. The tests that break engines come last."""

import json
import random
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.error import HTTPError

import msgspec
import pytest
import zmq

from kvpush_connector.contract import RELEASE_ROUTE, Role
from kvpush_connector.journal import FAULT_HEADER, WATCH_HEADER
from kvpush_connector.secure_sockets import secure
from kvpush_lab import client
from kvpush_lab.engines import PACED_CACHE_BLOCKS, Model
from kvpush_lab.legs import leg_bodies, open_request
from kvpush_lab.processes import wait_until
from tests.support.asking import (
    complete,
    computed_tokens,
    early_tokens,
    first_tokens,
    fresh_prompt,
    identity,
    kv_use,
    outcomes,
    preemptions,
    pushes,
    quarantined,
    unsplit,
)
from tests.support.doors import assert_side_channel_is_closed
from tests.support.stacks import frozen

LEASE = 6
TP2, SYNC = "--tensor-parallel-size=2", "--no-async-scheduling"
PREEMPTS = "--no-scheduler-reserve-full-isl"  # admits a prompt that will not fit
# Between them: each role with one rank and two, and with async scheduling on, as it is by default, and off.
LAYOUTS = {"tp1-tp1": (0, 0), "tp2sync-tp1": (1, 0), "tp1-tp2sync": (0, 1)}


@pytest.fixture(scope="module")
def pairs(stack):
    for role in Role:
        stack.start_engine(role, Model.PACED, flags=["--shutdown-timeout=120", PREEMPTS], kv_lease_duration=LEASE)
        stack.start_engine(
            role, Model.PACED, flags=[TP2, SYNC, "--kv-cache-memory-bytes=512M", PREEMPTS], kv_lease_duration=LEASE
        )
    stack.wait_for_engines()
    pairs = {}
    for name, (p, d) in LAYOUTS.items():
        prefill, decode = stack.engines[Role.PREFILL][p], stack.engines[Role.DECODE][d]
        router = stack.start_router("--min-remote-prefill-tokens=0", "--probes-per-minute=0", engines=[prefill, decode])
        pairs[name] = SimpleNamespace(prefill=prefill, decode=decode, url=router.url)
    return pairs


@pytest.fixture(params=LAYOUTS)
def any_pair(pairs, request):
    yield pairs[request.param]
    assert_empty(pairs[request.param])


@pytest.fixture
def pair(pairs):
    yield pairs["tp1-tp1"]
    assert_empty(pairs["tp1-tp1"])


def assert_empty(pair, seconds=5):
    wait_until(lambda: not kv_use(pair.prefill.url) and not kv_use(pair.decode.url), "both caches to empty", seconds)


def assert_serves(pair):
    prompt = fresh_prompt(300)
    expected = unsplit(pair.prefill.url, prompt)
    # After a failure the router rests the pair for a moment, and serves on one engine.
    wait_until(lambda: complete(pair.url, [*fresh_prompt(1), *prompt], 1)[1] == "split", "the pair to be used")
    assert complete(pair.url, prompt) == (expected, "split")


def legs(pair, prompt, /, **decode_fields):
    prefill_leg, decode_leg = leg_bodies(pair.prefill.url, prompt)
    return prefill_leg, decode_leg | decode_fields


def status_of(url, body):
    with closing(open_request(url, body)) as connection:
        return connection.getresponse().status


def register(pair, tokens):
    """Decode has registered its blocks, and prefill is still computing. Returns both connections."""
    prefill_leg, decode_leg = legs(pair, fresh_prompt(tokens))
    held, waiting = kv_use(pair.decode.url), open_request(pair.decode.url, decode_leg)
    wait_until(lambda: kv_use(pair.decode.url) > held, "decode to allocate", interval=0.01)
    computing = open_request(pair.prefill.url, prefill_leg)
    wait_until(lambda: kv_use(pair.prefill.url), "prefill to begin", interval=0.01)
    return computing, waiting


def test_cold_partly_cached_and_fully_cached_prompts_get_an_unsplit_engines_answer(any_pair):
    shared = fresh_prompt(640)
    for prompt in (shared + fresh_prompt(100), shared + fresh_prompt(300), shared, shared, shared[:1], shared[:65]):
        computed, pushed = computed_tokens(any_pair.decode.url), pushes(any_pair.prefill.url)
        assert complete(any_pair.url, prompt) == (unsplit(any_pair.prefill.url, prompt), "split")
        assert computed_tokens(any_pair.decode.url) - computed <= 1
        assert pushes(any_pair.prefill.url) == pushed + 1  # one, however many ranks wrote
    assert unsplit(any_pair.decode.url, shared) == unsplit(any_pair.prefill.url, shared)


def test_clients_that_leave_at_random_moments_leak_nothing(any_pair, request):
    chance, refused = random.Random(7), outcomes(any_pair.decode.url, "refused")
    count = 200 if "tp1-tp1" in request.node.name else 50
    clients = [
        (fresh_prompt(chance.randint(1, 1200)), chance.random() < 0.5, chance.uniform(0, 0.7)) for _ in range(count)
    ]

    def leave(prompt, stream, after):
        with closing(open_request(any_pair.url, {"prompt": prompt, "max_tokens": 100, "stream": stream})):
            time.sleep(after)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda each: leave(*each), clients))
    assert_empty(any_pair, seconds=5)
    assert outcomes(any_pair.decode.url, "refused") == refused
    prompt = fresh_prompt(2048)
    assert complete(any_pair.url, prompt) == (unsplit(any_pair.prefill.url, prompt), "split")


def test_more_prompts_than_either_cache_holds_are_all_answered(any_pair):
    prompts = [fresh_prompt(1500) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: complete(any_pair.url, prompt, 20), prompts))
        assert answers == [
            (text, "split") for text in pool.map(lambda p: unsplit(any_pair.prefill.url, p, 20), prompts)
        ]


def test_a_long_prompt_is_written_chunk_by_chunk_and_counts_as_one_push(any_pair):
    prompt, early, pushed = fresh_prompt(3000), early_tokens(any_pair.prefill.url), pushes(any_pair.prefill.url)
    assert complete(any_pair.url, prompt) == (unsplit(any_pair.prefill.url, prompt), "split")
    assert early_tokens(any_pair.prefill.url) - early >= 1024
    assert pushes(any_pair.prefill.url) - pushed == 1


def test_a_prefix_that_prefill_is_still_computing_for_another_request_is_not_pushed_early(any_pair):
    for _ in range(3):
        shared = fresh_prompt(1100)
        prompts = [shared + fresh_prompt(tokens) for tokens in (10, 700, 1200)]
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda prompt: complete(any_pair.url, prompt)[0], prompts))
        assert answers == [unsplit(any_pair.prefill.url, prompt) for prompt in prompts]


def test_a_prompt_that_prefill_preempts_between_chunks_still_arrives_whole(any_pair):
    before, prompt = preemptions(any_pair.prefill.url), fresh_prompt(3900)
    hogs = [open_request(any_pair.prefill.url, {"prompt": fresh_prompt(3000), "max_tokens": 50}) for _ in range(2)]
    wait_until(lambda: kv_use(any_pair.prefill.url) > 0.7, "other requests to fill prefill", interval=0.02)
    answer = complete(any_pair.url, prompt)
    for hog in hogs:
        hog.close()
    assert preemptions(any_pair.prefill.url) > before
    assert answer == (unsplit(any_pair.prefill.url, prompt), "split")


def test_a_prefix_that_only_prefill_has_cached_is_pushed_whole(any_pair):
    prompt = fresh_prompt(2000)
    complete(any_pair.prefill.url, prompt[:1300], 1)
    assert complete(any_pair.url, prompt) == (unsplit(any_pair.prefill.url, prompt), "split")


def test_decode_serves_a_follow_up_alone_but_never_a_long_prompt_that_it_has_lost(pair, stack):
    url, prompt = stack.start_router("--roles=Fixed", engines=[pair.prefill, pair.decode]).url, fresh_prompt(2000)
    assert complete(url, prompt)[1] == "split"
    prompt += fresh_prompt(40)
    assert complete(url, prompt) == (unsplit(pair.prefill.url, prompt), "local; reason=cached_prefix")
    for _ in range(3):
        complete(pair.decode.url, fresh_prompt(3000), 1)  # which pushes it out of the cache
    prompt, computed = prompt + fresh_prompt(40), computed_tokens(pair.decode.url)
    assert complete(url, prompt) == (unsplit(pair.prefill.url, prompt), "split")
    assert computed_tokens(pair.decode.url) - computed <= 1
    stack.servers[-1].daemon.kill()  # or its probes would go on


@pytest.mark.parametrize("change", ["another token", "shorter", "another salt"])
def test_kv_is_accepted_only_for_the_same_prompt(pair, change):
    prompt, before = fresh_prompt(300), outcomes(pair.decode.url, "mismatch")
    other = {"another token": {"prompt": [5, *prompt[1:]]}, "shorter": {"prompt": prompt[:100]}}
    prefill_leg, decode_leg = legs(pair, prompt, **other.get(change, {"cache_salt": "tenant"}))
    assert status_of(pair.prefill.url, prefill_leg) == 200
    assert status_of(pair.decode.url, decode_leg) == 500
    assert outcomes(pair.decode.url, "mismatch") == before + 1


def test_a_prefill_that_generates_past_the_prompt_pushes_nothing(pair):
    prefill_leg, decode_leg = legs(pair, fresh_prompt(63))
    assert status_of(pair.prefill.url, prefill_leg | {"max_tokens": 5}) == 200
    assert status_of(pair.decode.url, decode_leg) == 500


def answer_of(url, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "return_token_ids": True} | fields
    body["return_weight_versions"] = True
    answer = client.request_json(f"{url}/v1/completions", body)
    return answer["choices"], answer["usage"]


def test_an_answer_starts_from_prefills_token_and_vllms_own_timings_stay_sane(any_pair):
    prompt, decode = fresh_prompt(700), any_pair.decode.url
    before, earlier = first_tokens(decode), client.Scrape(decode)
    assert complete(any_pair.url, prompt, stream=True) == (unsplit(any_pair.prefill.url, prompt), "split")
    wait_until(lambda: first_tokens(decode) == before + 1, "decode to count it", 5)
    for name in (f"vllm:request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "inference")):
        assert 0 < client.Scrape(decode).total(name) - earlier.total(name) < 60


@pytest.mark.parametrize("ending", ["stop_token_ids", "stop", "max_tokens", "the model's length"])
def test_prefills_token_can_end_the_answer(pair, ending):
    prompt = fresh_prompt(4095 if ending == "the model's length" else 500)
    (first,), _ = answer_of(pair.prefill.url, prompt, max_tokens=1, cache_salt="own")
    values = {"stop_token_ids": first["token_ids"], "stop": first["text"], "max_tokens": 1}
    fields = {ending: values[ending]} if ending in values else {"max_tokens": None}
    before = first_tokens(pair.decode.url)
    assert answer_of(pair.url, prompt, **fields) == answer_of(pair.prefill.url, prompt, cache_salt="own", **fields)
    wait_until(lambda: first_tokens(pair.decode.url) == before + 1, "decode to count it", 5)


@pytest.mark.parametrize("fields", [{"seed": 1, "temperature": 2}, {"logprobs": 1}, {"min_tokens": 2}])
def test_prefills_token_is_not_used_where_it_would_not_be_exact(pair, fields):
    prompt, before = fresh_prompt(500), first_tokens(pair.decode.url)
    assert answer_of(pair.url, prompt, **fields) == answer_of(pair.prefill.url, prompt, cache_salt="own", **fields)
    assert first_tokens(pair.decode.url) == before


@pytest.mark.parametrize(
    "change",
    [
        *({name: None} for name in ("remote_engine_id", "remote_host", "remote_port", "tp_size")),
        {"remote_port": "5600"},
        {"remote_host": "not a host"},
        {"tp_size": 0},
        {"tp_size": 4},
        {"handoff_id": ["list"]},
        {"remote_engine_id": "an-earlier-process"},
    ],
    ids=str,
)
def test_bad_transfer_parameters_fail_that_request_only(pair, change):
    _, decode_leg = legs(pair, fresh_prompt(100))
    params = {name: value for name, value in (decode_leg["kv_transfer_params"] | change).items() if value is not None}
    assert status_of(pair.decode.url, decode_leg | {"kv_transfer_params": params}) == 500
    assert_serves(pair)


def test_parameters_for_the_other_role_or_of_the_wrong_type_harm_nothing(pair):
    prefill_leg, decode_leg = legs(pair, fresh_prompt(100))
    assert status_of(pair.decode.url, prefill_leg) == status_of(pair.prefill.url, decode_leg) == 200
    # Decode has taken its leg as a stand-in, so it holds the KV until it is released, as prefill would.
    wait_until(lambda: kv_use(pair.decode.url), "decode to hold the KV", 2)
    client.request_json(pair.decode.url + RELEASE_ROUTE + prefill_leg["kv_transfer_params"]["handoff_id"], {})
    assert_empty(pair, seconds=LEASE / 2)
    for engine in (pair.prefill, pair.decode):
        for hidden in ("text", [1], 0):
            status_of(engine.url, {"prompt": "Hi", "max_tokens": 1, "vllm_xargs": {"kv_transfer_params": hidden}})
    assert_serves(pair)


def test_the_side_channel_survives_malformed_messages_and_refuses_strangers(pair, stack):
    def handshake(rank):
        return [b"", msgspec.msgpack.encode([b"get_meta_msg", 0, rank])]

    for engine in (pair.prefill, pair.decode):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger, socket.rcvtimeo = 0, 10_000
            secure(socket, is_server=False, key=stack.internal_key)
            socket.connect(f"tcp://127.0.0.1:{identity(engine)['side_channel_port']}")
            for frames in ([b""], [b"", b"\xc1"], [b"a"] * 5, [b"kvpush/1", b"\x80"], [b"", b"\x91" * 100_000]):
                socket.send_multipart(frames)
            socket.send_multipart(handshake(rank=9))
            assert socket.recv_multipart()[1] == b""
            socket.send_multipart(handshake(rank=0))
            assert len(socket.recv_multipart()[1]) > 100
        assert_side_channel_is_closed(identity(engine), stack.internal_key)
    assert_serves(pair)


def test_decodes_rejection_reaches_the_client_and_releases_prefill(pair):
    expired = outcomes(pair.prefill.url, "expired")
    with pytest.raises(HTTPError) as refusal:
        complete(pair.url, fresh_prompt(1000), max_tokens=8, min_tokens=9)  # which prefill is not sent
    assert (refusal.value.status, json.load(refusal.value)["error"]["code"]) == (400, 400)
    assert_empty(pair, seconds=LEASE / 2)
    assert outcomes(pair.prefill.url, "expired") == expired


def test_prefill_is_released_when_decode_needs_nothing(pair):
    prefill_leg, decode_leg = legs(pair, fresh_prompt(100), prompt_logprobs=0)
    assert status_of(pair.prefill.url, prefill_leg) == status_of(pair.decode.url, decode_leg) == 200
    assert_empty(pair, seconds=LEASE / 2)


def test_prefill_reports_no_failure_when_decode_has_already_said_that_it_needs_nothing(pair):
    prefill_leg, decode_leg = legs(pair, fresh_prompt(100), prompt_logprobs=0)
    assert status_of(pair.decode.url, decode_leg) == 200
    assert client.request_json(f"{pair.prefill.url}/v1/completions", prefill_leg)["kv_transfer_params"]


@pytest.mark.parametrize("local_below", [0, 64], ids=["new", "follow-up"])
def test_a_lease_lasts_while_decode_asks_and_ends_when_nobody_does(pair, local_below):
    """Decode's room for this prefill engine is taken by a handoff whose prefill leg never comes."""
    filler = open_request(pair.decode.url, legs(pair, fresh_prompt(3500))[1])
    wait_until(lambda: kv_use(pair.decode.url) > 0.4, "decode to allocate")
    prompt = fresh_prompt(2000)
    prefill_leg, decode_leg = legs(pair, prompt)
    decode_leg["kv_transfer_params"]["local_below"] = local_below
    queued = open_request(pair.decode.url, decode_leg)
    assert status_of(pair.prefill.url, prefill_leg) == 200
    handoff = decode_leg["kv_transfer_params"]["handoff_id"]
    wait_until(lambda: client.request_json(f"{pair.decode.url}/kvpush/progress/{handoff}") == "queued", "the offer", 3)

    expired = outcomes(pair.prefill.url, "expired")
    assert status_of(pair.prefill.url, legs(pair, fresh_prompt(100))[0]) == 200  # younger, and unwanted
    wait_until(lambda: outcomes(pair.prefill.url, "expired") == expired + 1, "the unwanted lease to end", 3 * LEASE)
    filler.close()
    with closing(queued):
        assert json.load(queued.getresponse())["choices"][0]["text"] == unsplit(pair.prefill.url, prompt, 1)


def test_decode_is_told_when_prefill_aborts(any_pair):
    computing, waiting = register(any_pair, 4000)
    computing.close()
    with closing(waiting):
        assert waiting.getresponse().status == 500


def test_a_frozen_prefills_blocks_stay_quarantined_and_its_late_write_harms_no_one(any_pair):
    computing, waiting = register(any_pair, 3900)
    prompt = fresh_prompt(3900)
    with frozen(any_pair.prefill), closing(computing):
        waiting.close()
        wait_until(lambda: quarantined(any_pair.decode.url) == 61, "the blocks to be quarantined")
        # This needs all the rest of the cache, and is still generating when prefill wakes.
        bystander = open_request(any_pair.decode.url, {"prompt": prompt, "max_tokens": 60, "temperature": 0})
        wait_until(lambda: kv_use(any_pair.decode.url) > 0.95, "the bystander to fill the cache", interval=0.02)
    with closing(bystander):
        answer = json.load(bystander.getresponse())["choices"][0]["text"]
    assert answer == unsplit(any_pair.prefill.url, prompt, 60)
    wait_until(lambda: not quarantined(any_pair.decode.url), "prefill to confirm")


def test_two_routers_serve_on_while_prefill_is_frozen_and_it_holds_a_quarter_of_decodes_cache_at_most(pair, stack):
    urls = [
        pair.url,
        stack.start_router("--roles=Fixed", "--probes-per-minute=0", engines=[pair.prefill, pair.decode]).url,
    ]
    prompts, began = [fresh_prompt(900) for _ in range(8)], early_tokens(pair.prefill.url)
    with ThreadPoolExecutor(len(prompts)) as pool:
        asked = [pool.submit(complete, urls[n % 2], prompt, stream=True) for n, prompt in enumerate(prompts)]
        wait_until(lambda: early_tokens(pair.prefill.url) > began, "a push", interval=0.01)
        with frozen(pair.prefill):
            answers, served = zip(*(each.result() for each in asked), strict=True)
            assert 0 < quarantined(pair.decode.url) <= (PACED_CACHE_BLOCKS + 1) / 4
            assert identity(pair.decode)["problem"] is None
    assert sum(each.startswith("fallback") for each in served) >= 4
    assert list(answers) == [unsplit(pair.prefill.url, prompt) for prompt in prompts]
    assert_serves(pair)


def test_a_prefill_that_restarts_frees_its_quarantine_and_is_used_again(pair, stack):
    computing, waiting = register(pair, 3000)
    with closing(computing), closing(waiting):
        pair.prefill.daemon.kill()
    wait_until(lambda: quarantined(pair.decode.url), "the blocks to be quarantined: death is not yet known")
    pair.prefill.start()
    stack.wait_for_engines()
    wait_until(lambda: not quarantined(pair.decode.url), "decode to meet the new process", 10)
    assert_serves(pair)


@pytest.mark.qualify
def test_a_starved_decode_says_so_drains_at_once_and_comes_back(pair, stack):
    old_id = identity(pair.decode)["engine_id"]
    computing, waiting = register(pair, 4090)  # one prompt may take any share of the cache, and this takes half
    with frozen(pair.prefill):
        assert not select.select([waiting.sock], [], [], 0)[0]
        waiting.close()
        wait_until(lambda: identity(pair.decode)["serves_alone"], "decode to say that it is starved")
        assert status_of(pair.decode.url, {"prompt": fresh_prompt(100), "max_tokens": 2}) == 200
        too_long = {"prompt": fresh_prompt(4090), "max_tokens": 2}
        with client.request(f"{pair.decode.url}/v1/completions", too_long, headers={WATCH_HEADER: "faults"}) as answer:
            assert answer.headers[FAULT_HEADER] == "declined"
        wait_until(lambda: status_of_health(pair.decode) == 503, "its health check to fail", interval=1)
        pair.decode.daemon.process.terminate()
        pair.decode.daemon.process.wait(timeout=30)  # far less than its shutdown timeout
        pair.decode.restart()
    with closing(computing):
        computing.getresponse()
    stack.wait_for_engines()
    assert_serves(pair)
    wait_until(lambda: not pushes(pair.prefill.url, peer_engine_id=old_id), "the old peer's series to go")


def status_of_health(engine):
    try:
        with client.request(f"{engine.url}/health") as response:
            return response.status
    except HTTPError as error:
        return error.status


def test_engines_that_are_told_to_stop_finish_their_push_and_their_stream_and_then_exit(pairs):
    pair, prompt = pairs["tp1-tp1"], fresh_prompt(3500)
    expected = unsplit(pair.prefill.url, prompt, 100)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(complete, pair.url, prompt, 100, stream=True)
        wait_until(lambda: kv_use(pair.decode.url) and kv_use(pair.prefill.url), "the handoff to begin", interval=0.01)
        for engine in (pair.prefill, pair.decode):
            engine.daemon.process.terminate()
        assert answer.result() == (expected, "split")
    for engine in (pair.prefill, pair.decode):
        engine.daemon.process.wait(timeout=30)  # far less than its shutdown timeout
