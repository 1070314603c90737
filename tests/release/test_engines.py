"""Today's router in front of real engines that run a release's launcher and connector.

`make test` runs the last release's, and `make qualify` every release's.
"""

from urllib.error import HTTPError

import pytest

from kvpush_connector.contract import IDENTITY_ROUTE, Role
from kvpush_lab import client
from kvpush_lab.engines import Model
from kvpush_lab.fetch.engine import vllm_overlay
from kvpush_lab.processes import wait_until
from kvpush_lab.releases import RELEASES, RELEASES_VLLM
from tests.support.asking import kv_use
from tests.support.stacks import stack_for

INSTALL = "import pathlib, sys, kvpush_connector.payload as p; print(p.install_payload(pathlib.Path(sys.argv[1])))"
OLDER = [pytest.param(release, marks=pytest.mark.qualify) for release in RELEASES[:-1]]

pytestmark = pytest.mark.parametrize("released", [*OLDER, RELEASES[-1]], indirect=True, scope="package")


@pytest.fixture(scope="module")
def served(request, released):
    with stack_for(request) as stack:
        stack.launcher = released.python("-c", INSTALL, stack.folder / "released").strip()
        stack.engine_variables = vllm_overlay(RELEASES_VLLM)
        prefill, decode = (stack.start_engine(role, Model.PACED) for role in Role)
        stack.wait_for_engines()
        assert ("layout" not in client.request_json(prefill.url + IDENTITY_ROUTE)) == released.is_first_release
        assert "Using LBHNC KV cache layout" in prefill.log.read_text()  # or this is today's connector
        yield stack.start_router("--roles=Fixed", "--fallback-policy=Fail").url, prefill.url, stack.start_router().url
        wait_until(lambda: not kv_use(prefill.url) and not kv_use(decode.url), "both caches to empty", 5)


def chat(url, messages, **fields):
    """Returns a streamed answer's text, and how it was served."""
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "stream": True, **fields}
    with client.request(f"{url}/v1/chat/completions", body) as response:
        text = "".join(each["choices"][0]["delta"].get("content") or "" for each in client.events(response))
    return text, response.headers["X-KVPush-Served"]


def test_a_streamed_chat_is_split_and_its_follow_up_stays_on_decode(served):
    router, prefill, _ = served
    messages = [{"role": "user", "content": "Count the sheep in this field. " * 150}]
    answer, how = chat(router, messages)
    assert (bool(answer), answer, how) == (True, chat(prefill, messages, cache_salt="unsplit")[0], "split")

    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Again?"}]
    assert chat(router, messages) == (chat(prefill, messages, cache_salt="unsplit")[0], "local; reason=cached_prefix")


def test_with_the_defaults_a_conversation_gets_the_same_answers(served):
    _, prefill, router = served
    messages = [{"role": "user", "content": "Count the cows in this field. " * 150}]
    for _ in range(2):
        answer, how = chat(router, messages)
        assert answer == chat(prefill, messages, cache_salt="unsplit")[0] and not how.startswith("fallback")
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Again?"}]


def test_a_request_that_an_old_engine_answers_with_500_gets_that_answer_and_blames_no_pair(served):
    router, *_ = served
    messages = [{"role": "user", "content": "Count the goats in this field. " * 150}]
    with pytest.raises(HTTPError, match="500"):
        chat(
            router, messages, tools=[{"type": "function"}], tool_choice={"type": "function", "function": {"name": "f"}}
        )
    assert client.Scrape(router).values_of("kvpush_router_handoffs_total", "outcome") <= {"ok"}
