"""Runs the two examples in examples/gateway through the real Traefik, with OpenAI's client at its default settings.

Only their images and weights are the lab's. Each answer is checked against that of the same prompt sent directly.
"""

import itertools
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import yaml

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_lab import deploy, paths
from kvpush_lab.bench.contest import ENGINE_FLAGS, MODEL
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import LONGEST_LOAD_SECONDS
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.traefik import traefik

EXAMPLES, HOST = paths.CHECKOUT / "examples" / "gateway", "llm.example.com"
PROMPTS = [f"Story {number}. " + "the red box ran far " * 100 for number in range(4)]
ANSWER_TOKENS, LONG_ANSWER_TOKENS, CLIENTS = 30, 2300, 4  # the long one outlasts Traefik's timeout of 60 s for a read
INVARIANTS = {
    **dict.fromkeys(("wrong_answers", "wrong_models", "failed_requests", "failed_new_requests_in_failover"), ("==", 0)),
    **dict.fromkeys(("lists_both_models", "refuses_an_unknown_model"), ("==", 1)),
    "long_stream_seconds": (">=", 65),
    "first_event_share_of_a_stream": ("<=", 0.5),  # or something has buffered it
    "served_by_the_zone_that_returned": (">=", 1),
}
TARGETS = {"longest_request_in_failover_seconds": ("<=", 20), "retries_in_failover": ("==", 0)}


@dataclass
class Chat:
    model: str
    prompt: str
    began: float
    ended: float = 0.0
    first_event: float = 0.0  # stays 0 if no answer began
    text: str = ""
    answered_as: str = ""
    engine: str = ""
    retries: int = 0
    error: str = ""


def chat(api: Any, model: str, prompt: str, tokens: int = ANSWER_TOKENS) -> Chat:
    it, messages = Chat(model, prompt, time.monotonic()), [{"role": "user", "content": prompt}]
    session = {"X-Session-ID": str(it.began)}  # or these few prompts might all belong to one zone
    try:
        response = api.chat.completions.with_raw_response.create(
            model=model, messages=messages, max_tokens=tokens, temperature=0, stream=True, extra_headers=session
        )
        it.engine, it.retries = response.headers.get("X-KVPush-Engine", ""), response.retries_taken
        for event in response.parse():
            it.first_event, it.answered_as = it.first_event or time.monotonic(), event.model
            it.text += "".join(choice.delta.content or "" for choice in event.choices)
    except Exception as error:  # a stream that breaks raises those of the client's HTTP library
        it.error = repr(error)
    it.ended = time.monotonic()
    return it


def client_of(url: str) -> Any:
    http = openai.DefaultHttpxClient(trust_env=False)  # never through the machine's proxy
    return openai.OpenAI(base_url=url, api_key="none", default_headers={"Host": HOST}, http_client=http)


@contextmanager
def chatting(api: Any, models: Sequence[str]) -> Iterator[list[Chat]]:
    ended, stop, until = list[Chat](), threading.Event(), time.monotonic() + LONGEST_LOAD_SECONDS

    def keep_asking(number: int) -> None:
        for model, prompt in itertools.islice(itertools.cycle(itertools.product(models, PROMPTS)), 3 * number, None):
            if stop.wait(0.1) or time.monotonic() > until:
                return
            ended.append(chat(api, model, prompt))

    with ThreadPoolExecutor(CLIENTS) as pool:
        pool.map(keep_asking, range(CLIENTS))
        try:
            yield ended
        finally:
            stop.set()


class Story:
    def __init__(self, kubectl: Kubectl, url: str) -> None:
        self._kubectl, self._url, self._api = kubectl, url, client_of(f"{url}/v1")
        self.chats, self.figures, self.right = list[Chat](), dict[str, object](), dict[str, str]()

    def several_models(self) -> None:
        with self._example("several-models.yaml", "qwen"):
            direct = client_of(deploy.service_url(self._kubectl, "qwen") + "/v1")
            self.right = {prompt: chat(direct, "qwen", prompt).text for prompt in PROMPTS}
            self.figures["lists_both_models"] = int(
                {each.id for each in self._api.models.list()} == {"qwen", "gpt-oss"}
            )
            self.figures["refuses_an_unknown_model"] = int("NotFoundError" in chat(self._api, "other", "Hi").error)
            self.chats.append(chat(client_of(f"{self._url}/qwen/v1"), "qwen", PROMPTS[0]))
            with (
                step("Stream from both models, while the model routers and then one model's routers are replaced"),
                ThreadPoolExecutor(1) as pool,
                chatting(self._api, ("qwen", "gpt-oss")) as chats,
            ):
                long = pool.submit(chat, self._api, "qwen", PROMPTS[0], LONG_ANSWER_TOKENS)
                wait_until(lambda: len(chats) > 2 * CLIENTS, "the first answers")
                for deployment in ("models", "qwen-router"):
                    self._kubectl("rollout", "restart", f"deployment/{deployment}")
                    self._kubectl("rollout", "status", f"deployment/{deployment}", "--timeout=200s")
                it = long.result()
            self.chats += chats
            self.figures |= {
                "long_stream_seconds": 0 if it.error else round(it.ended - it.began),
                "first_event_share_of_a_stream": round((it.first_event - it.began) / (it.ended - it.began), 3),
                "retries_during_rollouts": sum(each.retries for each in chats),
            }

    def two_zones(self) -> None:
        with self._example("two-zones.yaml", "qwen"), chatting(self._api, ("qwen",)) as chats:
            wait_until(lambda: {each.engine[:6] for each in chats} >= {"qwen-a", "qwen-b"}, "both zones to answer")
            lost = [
                Pod.find(self._kubectl, it["metadata"]["name"]) for it in deploy.engine_pods(self._kubectl, "qwen-a")
            ]
            with step("Kill every engine of one zone, and wait for its return"):
                lost_at = time.monotonic()
                for pod in lost:
                    pod.signal(signal.SIGKILL)
                returned = wait_until(
                    lambda: self._served_since(chats, "qwen-a", lost_at + 5), "the zone to return", 300
                )
            routers = self._kubectl.items("pods", labels.as_selector(labels.of_role("qwen-b", labels.ROUTER_ROLE)))
            with step("Silently cut off the other zone's routers and engines"), ExitStack() as cuts:
                for each in (*routers, *deploy.engine_pods(self._kubectl, "qwen-b")):
                    cuts.enter_context(Pod.find(self._kubectl, each["metadata"]["name"]).cut_off())
                cut_at = time.monotonic()
                wait_until(lambda: chats[-1].began > cut_at + 25, "answers from the zone that is left", 90)
        # A stream cannot go on in another resource, so those that had begun in a lost zone end with an error.
        broken = [each for each in chats if each.error and each.first_event]
        self.chats += [each for each in chats if not each.error]
        for it in (each for each in chats if each.error):
            console.print(f"{it.began - lost_at:.1f} s after the first loss: {it.error}", markup=False)
        self.figures |= {
            "failed_new_requests_in_failover": sum(bool(each.error) for each in chats) - len(broken),
            "streams_lost_with_their_zone": len(broken),
            "retries_in_failover": sum(each.retries for each in chats),
            "longest_request_in_failover_seconds": round(max(each.ended - each.began for each in chats), 1),
            "served_by_the_zone_that_returned": returned,
        }

    @staticmethod
    def _served_since(chats: Sequence[Chat], resource: str, since: float) -> int:
        return sum(each.engine.startswith(resource) and each.began > since and not each.error for each in chats)

    @contextmanager
    def _example(self, file: str, model: str) -> Iterator[None]:
        documents = list(map(_for_the_lab, yaml.safe_load_all((EXAMPLES / file).read_text())))
        names = [each["metadata"]["name"] for each in documents if each["kind"] == kinds.INFERENCE.name]
        with ExitStack() as stack:
            stack.callback(self._remove, documents, names)
            with step(f"Apply {file}"):
                self._kubectl.apply(*documents)
                for name in names:
                    deploy.wait_until_settled(self._kubectl, name)
                wait_until(lambda: not chat(self._api, model, "Hi", 1).error, "an answer through Traefik", interval=1)
            yield

    def _remove(self, documents: list[Manifest], names: list[str]) -> None:
        self._kubectl("delete", "--cascade=background", "-f", "-", stdin=yaml.safe_dump_all(documents))
        for name in names:
            self._kubectl(
                "delete", "pods", "--selector", f"{labels.INSTANCE}={name}", "--grace-period=1", "--wait=false"
            )


def _for_the_lab(document: Manifest) -> Manifest:
    if document["kind"] == kinds.INFERENCE.name:
        spec, ours = document["spec"], deploy.lab_resource("", MODEL, ENGINE_FLAGS)["spec"]
        document["spec"] = spec | ours | {"model": spec["model"] | ours["model"]}
    elif document["kind"] == "Deployment":
        document["spec"]["template"]["spec"]["containers"][0]["image"] = (
            f"{images.KVPUSH_REPOSITORY}:{images.KVPUSH_TAG}"
        )
    return document


def gateway(kubectl: Kubectl, program: Path) -> Verdict:
    with traefik(kubectl, program, paths.RUNS) as url:
        story = Story(kubectl, url)
        story.several_models()
        story.two_zones()
    answered = [each for each in story.chats if not each.error]
    for each in (each for each in story.chats if each.error):
        console.print(each.error, markup=False)
    figures = story.figures | {
        "requests": len(story.chats),
        "failed_requests": len(story.chats) - len(answered),
        "wrong_answers": sum(not each.text or each.text != story.right[each.prompt] for each in answered),
        "wrong_models": sum(
            each.answered_as != each.model or not each.engine.startswith(each.model) for each in answered
        ),
    }
    return Verdict(figures, INVARIANTS, TARGETS)
