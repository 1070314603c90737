"""Adds, replaces and removes a LoRA adapter under load, and holds each answer against one engine that has both."""

import asyncio
import json
import math
import random
import signal
import time
from collections import Counter
from typing import Any

import aiohttp

from kvpush_connector.contract import Connector, Role
from kvpush_lab import client, deploy, paths
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import Exchange, background_load, stream
from kvpush_lab.scenarios.stage import count_failures, deployed, with_tenants
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import process_stack

NAME, TUNED = "adapters", "tuned"
TENANTS = ("search", "support")
OLD, NEW = "adapter", "adapter-retrained"
BAD = {"misshapen": "adapter-of-another-model", "absent": "no-such-folder"}
PROMPTS = 12  # few, so that new weights meet every prompt that the old ones have left in the caches
POLL_SECONDS = 1  # by when every router has polled the engines
INVARIANTS = {
    **dict.fromkeys(("wrong_answers", "failed_requests", "stale_answers", "engines_restarted"), ("==", 0)),
    **dict.fromkeys(("old_answers", "new_answers", "base_answers", "split_answers"), (">=", 20)),
    **dict.fromkeys(("bad_adapters_reported", "engines_killed"), ("==", 2)),
    **dict.fromkeys(("not_404_once_removed", "wrongly_listed"), ("==", 0)),
}


class Story:
    def __init__(self, kubectl: Kubectl, url: str) -> None:
        self._kubectl, self._url, self._chance = kubectl, url, random.Random(1)
        words = [[f"w{self._chance.randrange(100, 1000)}" for _ in range(300)] for _ in range(PROMPTS)]
        self._prompts, self._models = list(map(" ".join, words)), [Model.DENSE.served_name]
        self.figures: dict[str, Any] = {"wrongly_listed": 0, "engines_killed": 0}
        self.replaced_at = math.inf

    def next_request(self) -> Exchange:
        prompt, fields = self._chance.choice(self._prompts), {"model": self._chance.choice(self._models)}
        tokens = self._chance.choice((8, 40))
        return Exchange(prompt, tokens, Api.CHAT, fields=fields | {"ignore_eos": True}, headers=self._key())

    def tell(self, ended: list[Exchange]) -> None:
        def serve_a_while() -> None:
            seen = len(ended)
            wait_until(lambda: len(ended) > seen + 80, "more answers", 120)

        before = deploy.engine_containers(self._kubectl, NAME)
        with step("Add an adapter, and two bad ones"):
            self.figures["seconds_to_add"] = self._set({TUNED: OLD, **BAD})
            self._models += [TUNED, TUNED]
            serve_a_while()
            self.figures["bad_adapters_reported"] = sum("problem" in each for each in self._adapters().values())
            self._check_list(TUNED)
        with step("Replace it, as an engine of each role is killed"):
            self.figures["seconds_to_replace"] = self._set({TUNED: NEW, **BAD}, kills=True)
            self.replaced_at = time.monotonic() + POLL_SECONDS
            wait_until(lambda: self._adapters()[TUNED]["loaded"] == 3, "the killed engines to catch up", 300)
            serve_a_while()
        with step("Remove it"):
            del self._models[1:]
            serve_a_while()
            self._set({})
            wait_until(lambda: not self._listed(), "it to be unlisted", 30)
            # The list is the engines' own. A router that has yet to poll them still asks for the retired version.
            polled_at = time.monotonic() + POLL_SECONDS
            wait_until(lambda: ended[-1].began > polled_at, "the routers to poll", 30)
            fields = {"model": TUNED}
            gone = [Exchange(each, 1, Api.CHAT, fields=fields, headers=self._key()) for each in self._prompts]
            statuses = [each.status for each in asyncio.run(_ask_all(self._url, gone))]
            self.figures["not_404_once_removed"] = sum(each != 404 for each in statuses)
        stopped = len(before - deploy.engine_containers(self._kubectl, NAME))
        self.figures["engines_restarted"] = stopped - self.figures["engines_killed"]

    def _set(self, folders: dict[str, str], kills: bool = False) -> float:
        """Returns the seconds until every engine that serves has the adapter."""
        claim, began = f"pvc://{deploy.MODELS_CLAIM}/{paths.TINY_MODELS.name}", time.monotonic()
        before = self._adapters().get(TUNED, {}).get("version")
        wanted = [{"name": name, "uri": f"{claim}/{folder}"} for name, folder in folders.items()]
        self._kubectl.patch("di", NAME, {"spec": {"model": {"adapters": wanted}}})
        for role in Role if kills else ():
            Pod.find(self._kubectl, min(deploy.pod_urls(self._kubectl, NAME, role))).signal(signal.SIGKILL)
            self.figures["engines_killed"] += 1

        def has_all() -> bool:
            status, own = self._kubectl.get("di", NAME)["status"], self._adapters().get(TUNED, {})
            ready = sum(status[it]["ready"] for it in Role)
            return bool(own.get("version", before) != before and own["loaded"] == ready)

        wait_until(lambda: not folders or has_all(), "the engines to load it", 120, interval=0.2)
        return round(time.monotonic() - began, 1)

    def _adapters(self) -> dict[str, Any]:
        return {each["name"]: each for each in self._kubectl.get("di", NAME)["status"].get("adapters", ())}

    def _listed(self) -> set[str]:
        with client.request(f"{self._url}/v1/models", headers=self._key()) as response:
            return {each["id"] for each in json.load(response)["data"]} - {self._models[0]}

    def _key(self) -> dict[str, str]:
        return {"X-Api-Key": self._chance.choice(TENANTS)}

    def _check_list(self, *expected: str) -> None:
        self.figures["wrongly_listed"] += len(self._listed() ^ set(expected))


async def _ask_all(url: str, exchanges: list[Exchange]) -> list[Exchange]:
    async with aiohttp.ClientSession() as session:
        return [await stream(session, url, each) for each in exchanges]


def _judge(exchanges: list[Exchange], replaced_at: float) -> Counter[str]:
    """The reference is one engine that was started with both versions, under two names, and that has no cache."""
    modules = [f"{each}={paths.TINY_MODELS / each}" for each in (OLD, NEW)]
    models = {"base": Model.DENSE.served_name, "old": OLD, "new": NEW}
    asked = [(kind, prompt) for kind in models for prompt in {str(each.prompt) for each in exchanges}]
    with step("Check the answers against one engine"), process_stack() as stack:
        flags = ["--no-enable-prefix-caching", "--enable-lora", "--lora-modules", *modules]
        engine = stack.start_engine(Role.DECODE, Model.DENSE, Connector.NIXL_PULL, flags)
        stack.wait_for_engines()
        again = [Exchange(it, 40, Api.CHAT, fields={"model": models[kind], "ignore_eos": True}) for kind, it in asked]
        expected = dict(
            zip(asked, (each.answer.text for each in asyncio.run(_ask_all(engine.url, again))), strict=True)
        )
    counts = Counter(dict.fromkeys(("wrong_answers", "stale_answers"), 0))
    for each in (each for each in exchanges if each.answer.text):
        kinds = ("old", "new") if each.fields["model"] == TUNED else ("base",)
        kind = next((it for it in kinds if expected[it, str(each.prompt)].startswith(each.answer.text)), "wrong")
        counts[f"{kind}_answers"] += 1
        counts["stale_answers"] += kind == "old" and each.began > replaced_at
        counts["split_answers"] += kind != "base" and each.served.startswith("split")
    return counts


def adapters(kubectl: Kubectl) -> Verdict:
    # Fixed roles, since a tiny model gains nothing from a split, and the handoffs are what could go wrong.
    resource = deploy.always_split(deploy.lab_resource(NAME, Model.DENSE, ["--enable-lora"], decode={"replicas": 2}))
    with deployed(kubectl, with_tenants(kubectl, resource, TENANTS)) as url:
        story = Story(kubectl, url)
        with background_load(url, story.next_request, clients=4) as exchanges:
            story.tell(exchanges)
    figures = story.figures | {"requests": len(exchanges), "failed_requests": count_failures(exchanges)}
    return Verdict(dict.fromkeys(INVARIANTS, 0) | figures | _judge(exchanges, story.replaced_at), INVARIANTS)
