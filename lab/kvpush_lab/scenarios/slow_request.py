"""Slows a request by the queue, by prefill and by a link in turn, and reads in the routers' logs why it was slow."""

import asyncio
import json
import random
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import aiohttp

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.client import Scrape
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.apis import Api, Json
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import Exchange, background_load, stream
from kvpush_lab.scenarios.stage import count_failures, deployed
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_router.telemetry.timeline import Stage

NAME, SLOTS = "timed", 2
USUAL_TOKENS, LONG_TOKENS, ANSWER_TOKENS = 1024, 20_000, 8
BLOCKING_TOKENS = 150  # of the answers that hold decode's slots, for about 5 s
MEGABITS = 5  # at which a usual prompt's 2 MiB of KV takes over 3 s


def slow_request(kubectl: Kubectl) -> Verdict:
    resource = deploy.always_split(
        deploy.lab_resource(NAME, Model.PACED_LONG, decode={"args": [f"--max-num-seqs={SLOTS}"]})
    )
    figures: dict[str, object] = {}
    errors, exchanges, wrong = list[float](), list[Exchange](), 0
    with deployed(kubectl, resource):
        (prefill, _), (decode, decode_url) = (deploy.pod_urls(kubectl, NAME, role).popitem() for role in Role)
        ours, other = deploy.pod_urls(kubectl, NAME, labels.ROUTER_ROLE).values()
        slowed = partial(Pod.find(kubectl, prefill).slowed, Pod.find(kubectl, decode), MEGABITS)
        causes: dict[str, tuple[Stage, int, Callable[[], AbstractContextManager[None]]]] = {
            "routers_queue": (Stage.QUEUE, USUAL_TOKENS, partial(_decode_filled, ours, decode_url)),
            "engines_queue": (Stage.QUEUE, USUAL_TOKENS, partial(_decode_filled, other, decode_url)),
            "long_prompt": (Stage.PREFILL, LONG_TOKENS, nullcontext),
            "slow_link": (Stage.TRANSFER, USUAL_TOKENS, slowed),
        }
        for cause, (stage, tokens, slowing) in causes.items():
            for form in ("streamed", "whole"):
                with step(f"A {form} chat, slowed by: {cause}"), slowing():
                    exchanges.append(exchange := asyncio.run(_ask(ours, _chat(tokens, ANSWER_TOKENS, form))))
                line = wait_until(partial(_log_line, kubectl, exchange.headers["X-Request-Id"]), "the log line")
                console.print(json.dumps(line), markup=False, soft_wrap=True)
                logged_seconds = sum(line[f"{each}_ms"] for each in Stage) / 1e3
                errors.append(abs(logged_seconds / (exchange.ended - exchange.began) - 1))
                wrong += line["slowest"] != stage or line["served"] != "split"
                figures[f"{cause}_{form}"] = line["slowest"]
    figures |= {"wrong_stages": wrong, "worst_sum_error": round(max(errors), 3), "failed": count_failures(exchanges)}
    return Verdict(figures, {"wrong_stages": ("==", 0), "worst_sum_error": ("<=", 0.1), "failed": ("==", 0)})


def _chat(tokens: int, answer_tokens: int, form: str = "streamed") -> Exchange:
    digits = "".join(random.choices("0123456789", k=tokens))  # each is a token
    return Exchange(digits, answer_tokens, Api.CHAT, form == "streamed", headers={"X-Request-Id": secrets.token_hex()})


async def _ask(url: str, exchange: Exchange) -> Exchange:
    async with aiohttp.ClientSession() as session:
        return await stream(session, url, exchange)


@contextmanager
def _decode_filled(router_url: str, decode_url: str) -> Iterator[None]:
    """One long answer for each slot. After those, the clients send only requests that end at once."""
    lengths = iter([BLOCKING_TOKENS] * SLOTS)
    with background_load(router_url, lambda: _chat(16, next(lengths, 1)), clients=SLOTS):
        wait_until(lambda: Scrape(decode_url).total("vllm:num_requests_running") == SLOTS, "decode to be full")
        yield


def _log_line(kubectl: Kubectl, request_id: str) -> Json | None:
    routers = f"{labels.INSTANCE}={NAME},{labels.ROLE}={labels.ROUTER_ROLE}"
    lines = (line for line in kubectl("logs", "--selector", routers, "--tail=-1").splitlines() if request_id in line)
    return next((entry for entry in map(json.loads, lines) if entry["message"] == "request"), None)
