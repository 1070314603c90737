"""Engines of several endpoints or pods, on real vLLM. Each pod is the launcher, at a loopback address of its own."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import IDENTITY_ROUTE, Connector, Role
from kvpush_connector.shape import Shape
from kvpush_lab import client, legs
from kvpush_lab.cluster.lifecycle import private_network
from kvpush_lab.engines import Model
from kvpush_lab.processes import run, wait_until
from kvpush_lab.stack import KVPUSH
from tests.support.asking import complete, computed_tokens, early_tokens, fresh_prompt, kv_use, pushes, unsplit
from tests.support.logprobs import Answer, are_equal, ask, ask_unsplit, tiny_prompt
from tests.support.stacks import frozen, stack_for
from tests.support.tiers import tier

pytestmark = pytest.mark.qualify

# A model, prefill's shape and decode's.
QUALIFIED = {
    "window-pipeline": (Model.WINDOW, Shape(pipeline=2), Shape()),
    "latent-pipeline": (Model.MLA, Shape(pipeline=2), Shape(data=2)),
    "tensor-and-pipeline": (Model.DENSE, Shape(tensor=2, pipeline=2, pods=2), Shape()),
    "tensor-and-data": (Model.MOE, Shape(), Shape(tensor=2, data=2)),
    "data-of-spans": (Model.MOE, Shape(tensor=2, data=2, pods=4), Shape()),
    "pipeline-and-data": (Model.MOE, Shape(pipeline=2, data=2), Shape()),
    "stock-push": (Model.MOE, Shape(pipeline=2), Shape(data=2), Connector.NIXL_PUSH),
    "stock-pull": (Model.MOE, Shape(data=2), Shape(tensor=2, pods=2), Connector.NIXL_PULL),
}
LENGTHS = [1, 15, 16, 17, 32, 33, 47, 127, 128, 129, 257, 700, 1000]


@contextmanager
def deployment(request, model, prefill_shape, decode_shape, connector=Connector.KV_PUSH, **prefills_variables):
    with tier(), private_network("127.1.0.1"), stack_for(request) as stack:
        stack.engine_variables = prefills_variables
        start = partial(stack.start_group, model=model, connector=connector, flags=["--shutdown-timeout=60"])
        prefill = start(Role.PREFILL, shape=prefill_shape)
        stack.engine_variables = {}
        decode = start(Role.DECODE, shape=decode_shape)
        prefill.wait()
        decode.wait()
        members = [*(f"--prefill={url}" for url in prefill.urls), *(f"--decode={url}" for url in decode.urls)]
        router = stack.start_router_for(members, "--min-remote-prefill-tokens=0")
        yield SimpleNamespace(stack=stack, model=model, prefill=prefill, decode=decode, url=router.url, members=members)


def check_answers(it):
    """The reference is prefill's unsplit answer, which is itself checked against transformers."""
    reference = json.loads(Path(it.model.source, "reference.json").read_text())
    expected = Answer([f"w{token}" for token in reference["tokens"]], reference["logprobs"], None)
    for url in (*it.prefill.urls, *it.decode.urls):
        assert are_equal(ask_unsplit(url, reference["prompt"], len(expected.words)), expected)
    prompts, computed = [tiny_prompt(length) for length in LENGTHS], sum(map(computed_tokens, it.decode.urls))
    prompts.append([{"type": "text", "text": " ".join(f"w{token}" for token in tiny_prompt(300))}])
    with ThreadPoolExecutor(4) as pool:
        split = list(pool.map(partial(ask, it.url), prompts))
        expected = list(pool.map(partial(ask_unsplit, it.prefill.urls[0]), prompts))
    assert {answer.served for answer in split} == {"split"}
    assert all(map(are_equal, split, expected))
    assert sum(map(computed_tokens, it.decode.urls)) - computed <= len(prompts)
    wait_until(lambda: not any(map(kv_use, (*it.prefill.urls, *it.decode.urls))), "the caches to empty", 10)


@contextmanager
def long_stream(url):
    """Yields a function that reads the rest of a stream which has begun, and checks it against an unbroken one."""
    body = {"prompt": tiny_prompt(200), "max_tokens": 150, "temperature": 0, "ignore_eos": True}
    whole = client.request_json(f"{url}/v1/completions", body)["choices"][0]["text"]
    with client.request(f"{url}/v1/completions", body | {"stream": True}) as response:
        events = client.events(response)
        begun = [next(events) for _ in range(3)]
        yield lambda: "".join(event["choices"][0]["text"] for event in (*begun, *events)) == whole


def exit_statuses(group):
    return [pod.daemon.process.wait(30) for pod in group.pods]


def resumes(router_url):
    return client.Scrape(router_url).total("kvpush_router_resumed_streams_total")


@pytest.fixture(scope="class")
def it(request):
    """A class's tests share their engines, and its last ones end them."""
    with deployment(request, *request.cls.layout) as it:
        yield it


class TestDataParallel:
    layout = Model.MLA, Shape(data=2), Shape(data=2, pods=2)

    def test_every_endpoint_pushes_to_every_other_and_the_answers_are_right(self, it):
        check_answers(it)
        names = [client.request_json(url + IDENTITY_ROUTE)["engine_id"].partition(".")[0] for url in it.decode.urls]
        assert names == ["decode-1-0-dp0", "decode-1-1-dp1"]
        assert all(pushes(url, peer=name) for url in it.prefill.urls for name in names)
        assert client.request_json(f"{it.url}/health") == {"prefill": 1, "decode": 1}

    def test_an_endpoint_that_waits_for_its_kv_lets_its_sibling_generate_and_then_gets_it(self, it):
        prompt = tiny_prompt(100)
        prefill_leg, decode_leg = legs.leg_bodies(it.prefill.urls[1], prompt)
        with closing(legs.open_request(it.decode.urls[1], decode_leg)) as waiting:
            wait_until(lambda: kv_use(it.decode.urls[1]), "the request to wait")
            expected = ask_unsplit(it.decode.urls[0], prompt, 20)
            client.request_json(f"{it.prefill.urls[1]}/v1/completions", prefill_leg)
            assert json.load(waiting.getresponse())["choices"][0]["text"].strip() == expected.words[0]

    def test_a_silent_pod_takes_its_whole_engine_out_of_use_until_it_is_back(self, it):
        with frozen(it.decode.pods[1]):
            problem = wait_until(
                lambda: client.request_json(it.decode.urls[0] + IDENTITY_ROUTE)["problem"], "a problem"
            )
            assert "decode-1-1" in problem
        it.decode.wait()
        wait_until(lambda: ask(it.url, tiny_prompt(50)).served == "split", "the router to use it again")

    def test_a_killed_pod_ends_its_engine_and_the_stream_goes_on_elsewhere(self, it):
        with long_stream(it.url) as is_unbroken:
            it.decode.pods[1].daemon.kill()
            assert is_unbroken()
        assert exit_statuses(it.decode) == [1, -signal.SIGKILL]
        assert resumes(it.url) == 1

    def test_a_drain_finishes_the_stream_of_one_endpoint_while_the_other_is_idle(self, it):
        with long_stream(it.prefill.urls[1]) as is_unbroken:
            it.prefill.pods[0].daemon.process.terminate()
            assert is_unbroken()
        assert exit_statuses(it.prefill) == [0]


class TestAcrossPods:
    layout = Model.DENSE, Shape(pipeline=2, pods=2), Shape(tensor=2, pods=2)

    def test_a_pipeline_pushes_while_it_prefills_to_a_tensor_group_and_the_answers_are_right(self, it):
        check_answers(it)
        assert early_tokens(it.prefill.urls[0]) > 1000

    def test_verify_passes(self, it):
        assert json.loads(run(KVPUSH, "verify", *it.members, "-o", "json"))["passed"]

    def test_stopping_the_headless_pod_drains_the_engine_first(self, it):
        with long_stream(it.url) as is_unbroken:
            it.decode.pods[1].daemon.process.terminate()
            assert is_unbroken()
        assert exit_statuses(it.decode) == [0, 0]
        assert not resumes(it.url)


@pytest.mark.parametrize("layout", QUALIFIED)
def test_other_layouts(request, layout):
    with deployment(request, *QUALIFIED[layout]) as it:
        check_answers(it)


def test_a_stage_with_no_layer_of_some_cache_group(request):
    """The first stage has one layer, which has a sliding window."""
    with deployment(request, Model.WINDOW, Shape(pipeline=2), Shape(), VLLM_PP_LAYER_PARTITION="1,3") as it:
        check_answers(it)
        assert early_tokens(it.prefill.urls[0])


def test_a_compile_in_another_pod_of_the_engine_is_no_hang(request):
    with deployment(request, Model.PACED_LONG, Shape(), Shape(tensor=2, pods=2)) as it:
        prompt = fresh_prompt(300)
        it.stack.stall_next_step(it.decode.pods[1].name, "nvcc", 15)
        assert complete(it.url, prompt, stream=True) == (unsplit(it.prefill.urls[0], prompt), "split")
        assert not resumes(it.url)
        assert it.decode.pods[1].log.with_name(f"{it.decode.pods[1].name}.taken").exists()  # or nothing compiled
