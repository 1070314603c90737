"""Through `kvpush-lab serve`, as a user would run it."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from kvpush_lab import client
from kvpush_lab.fetch.engine import fetch_engine
from kvpush_lab.processes import run, wait_until
from kvpush_lab.stack import KVPUSH
from tests.support.asking import complete, computed_tokens, fresh_prompt, kv_use, unsplit
from tests.support.doors import shakes_hands
from tests.support.tiers import tier

pytestmark = pytest.mark.qualify


@pytest.fixture(scope="module", params=["NixlPush", "NixlPull"])
def served(request):
    with tier():
        fetch_engine()
    command = [
        f"{KVPUSH}-lab",
        "serve",
        "--model=paced",
        f"--connector={request.param}",
        "--min-remote-prefill-tokens=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as lab:
        try:
            served = json.loads(lab.stdout.readline())
            yield served
        finally:
            lab.send_signal(signal.SIGTERM)
    assert lab.returncode == 0
    assert not any(Path(f"/proc/{engine['pid']}").exists() for engine in served["prefill"] + served["decode"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_split_answer_equals_an_unsplit_one(served, stream):
    prefill, decode, prompt = served["prefill"][0]["url"], served["decode"][0]["url"], fresh_prompt(700)
    before = computed_tokens(decode)
    assert complete(served["router"], prompt, stream=stream) == (unsplit(prefill, prompt), "split")
    assert computed_tokens(decode) - before <= 1


def test_verify_checks_them_too(served):
    engines = (f"--{role}={served[role][0]['url']}" for role in ("prefill", "decode"))
    (pair,) = json.loads(run(KVPUSH, "verify", *engines, "--output=json"))["pairs"]
    assert pair["passed"] and pair["bytesPerSecond"] > 0


def test_the_side_channel_refuses_strangers_and_the_window_is_known(served):
    about = client.request_json(f"{served['prefill'][0]['url']}/kvpush/identity")
    assert (shakes_hands(about["side_channel_host"], about["side_channel_port"]), about["has_sliding_window"]) == (
        False,
        False,
    )


def test_clients_that_leave_during_prefill_leak_nothing(served):
    for _ in range(3):
        with pytest.raises(TimeoutError):
            client.request(f"{served['router']}/v1/completions", {"prompt": fresh_prompt(1300), "stream": True}, 0.15)
    assert complete(served["router"], fresh_prompt(2048))[1] == "split"
    decode = served["decode"][0]["url"]
    wait_until(lambda: kv_use(decode) == 0, "decode's cache to empty", 10)
