"""Three tenants share one prefill and two decode engines, through two routers with the default settings.

One tenant sends each kind of costly request, first to a healthy fleet and then while prefill is frozen and thawed. The
two others are bystanders, with streamed chats whose answers are checked. They also send each other's prompts.
"""

import asyncio
import itertools
import random
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import aiohttp

from kvpush_capacity.traces.requests import TracedRequest
from kvpush_capacity.traces.text import prompt_for
from kvpush_connector.contract import IDENTITY_ROUTE, QUARANTINED_BLOCKS_METRIC, Role
from kvpush_lab.client import Scrape, request_json
from kvpush_lab.engines import PACED_CACHE_BLOCKS, Model
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios import costly
from kvpush_lab.scenarios.apis import Api, Json
from kvpush_lab.scenarios.load import Exchange, background_load
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import count_failures, wait_for_split_requests
from kvpush_lab.scenarios.tenant_load import TenantKeys
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Server, Stack, process_stack

NOISY, BYSTANDERS = "noisy", ("search", "support")
CLIENTS, PROMPT_TOKENS, ANSWER_TOKENS = 3, 1200, 16  # of each bystander, on each router
FROZEN_SECONDS = 36
MOST_SEQUENCES = 16_384  # that vLLM allows
INVARIANTS = {
    "hung_engines": ("==", 0),
    "failed_bystanders": ("==", 0),
    "cross_tenant_cache_hits": ("==", 0),
    "wrong_answers": ("==", 0),
    "charge_error": ("<=", 0.05),
    "failed_costly_requests": ("==", 0),
    "quarantined_share": ("<=", 0.25),
    # Without these, the figures above could be 0 for want of a test.
    "own_cache_hits": (">=", 4),
    "fallbacks_while_frozen": (">=", 12),
}


class Story:
    def __init__(self, stack: Stack) -> None:
        self._engines = [engine for role in Role for engine in stack.engines[role]]
        self._keys = TenantKeys(stack.folder / "tenant-keys", (NOISY, *BYSTANDERS))
        self._routers = [stack.start_router("--roles=Fixed", f"--tenant-keys={self._keys.folder}") for _ in range(2)]
        self._urls, self._numbers = itertools.cycle([router.url for router in self._routers]), itertools.count()
        self._chance, self.sent = random.Random(1), list[costly.Sent]()

    def cache_hits(self) -> tuple[int, int]:
        """Returns how often a tenant's prompt was found cached after another had sent it, and after itself had."""

        def is_hit(tenant: str, api: Api, prompt: str) -> bool:
            before = self._total("vllm:prefix_cache_hits_total")
            send = partial(costly.send_whole, body=api.body(prompt, 2, is_streamed=True), api=api)
            self.sent.append(asyncio.run(self._as(tenant, send)))
            return self._total("vllm:prefix_cache_hits_total") > before

        first, second = BYSTANDERS
        prompts = {api: self._prompt() for api in Api}
        hits = [[is_hit(tenant, api, prompts[api]) for tenant in (first, second, first)] for api in Api]
        return sum(others for _, others, _ in hits), sum(own for _, _, own in hits)

    def charge_error(self) -> float:
        """The worst of the streams that are left early. Tokens that were on their way to the client count as error."""

        def error(body: Json, after_tokens: int) -> float:
            before = self._charged()
            sent = asyncio.run(self._as(NOISY, partial(costly.send_and_leave, body=body, after_tokens=after_tokens)))
            wait_until(lambda: self._charged() > before, "the charge")
            console.print(f"Read {sent.tokens} tokens, and was charged {self._charged() - before:g}")
            return abs((self._charged() - before) / sent.tokens - 1)

        return max(itertools.starmap(error, costly.left_early(self._chance)))

    def send_most_sequences(self) -> float:
        body = costly.KINDS["n"][1](MOST_SEQUENCES, self._chance)
        self.sent.append(asyncio.run(self._as(NOISY, partial(costly.send_whole, body=body))))
        return round(self.sent[-1].seconds, 2)

    def send_costly_requests(self, scale: int) -> dict[str, float]:
        """Returns the seconds that each kind took."""
        seconds = {}
        for kind, (size, make) in costly.KINDS.items():
            sent = asyncio.run(self._as(NOISY, partial(costly.send_whole, body=make(size * scale, self._chance))))
            self.sent.append(sent)
            seconds[f"{kind} {size * scale}"] = round(sent.seconds, 2)
        return seconds

    @contextmanager
    def bystanders(self) -> Iterator[list[list[Exchange]]]:
        def next_request(tenant: str) -> Exchange:
            return Exchange(self._prompt(), ANSWER_TOKENS, Api.CHAT, headers={"X-Api-Key": self._keys.current[tenant]})

        with ExitStack() as loads:
            yield [
                loads.enter_context(background_load(router.url, partial(next_request, tenant), CLIENTS, seconds=150))
                for router, tenant in itertools.product(self._routers, BYSTANDERS)
            ]

    def freeze_prefill(self) -> float:
        """Sends costly requests meanwhile. Returns the largest share of a decode cache that was quarantined."""
        (prefill, *decodes), thaw_at = self._engines, time.monotonic() + FROZEN_SECONDS
        prefill.daemon.signal(signal.SIGSTOP)
        try:
            self.send_costly_requests(scale=1)
            time.sleep(max(0, thaw_at - time.monotonic()))
            return max(Scrape(each.url).total(QUARANTINED_BLOCKS_METRIC) for each in decodes) / (PACED_CACHE_BLOCKS + 1)
        finally:
            prefill.daemon.signal(signal.SIGCONT)

    def count_hung_engines(self) -> int:
        """Counts those that have a problem now, or that a router has ever given up on, but for the frozen one."""

        def was_given_up(engine: Server) -> bool:
            lines = (line for router in self._routers for line in router.log.open() if f'"{engine.name}"' in line)
            is_frozen_one = engine is self._engines[0]
            return any(
                "reports a problem" in line or ("does not answer" in line and not is_frozen_one) for line in lines
            )

        return sum(bool(request_json(it.url + IDENTITY_ROUTE)["problem"]) or was_given_up(it) for it in self._engines)

    async def _as(
        self, tenant: str, send: Callable[[aiohttp.ClientSession, str], Awaitable[costly.Sent]]
    ) -> costly.Sent:
        async with aiohttp.ClientSession(
            headers={"X-Api-Key": self._keys.current[tenant]}, read_bufsize=2**20
        ) as session:
            return await send(session, next(self._urls))

    def _prompt(self) -> str:
        return prompt_for(TracedRequest(0, PROMPT_TOKENS, ANSWER_TOKENS), next(self._numbers))

    def _total(self, metric: str) -> float:
        return sum(Scrape(engine.url).total(metric) for engine in self._engines)

    def _charged(self) -> float:
        return sum(Scrape(it.url).total("kvpush_router_tenant_tokens_total", tenant=NOISY) for it in self._routers)


def neighbours() -> Verdict:
    with process_stack() as stack:
        with step("Start the engines and the routers"):
            for role in (Role.PREFILL, Role.DECODE, Role.DECODE):
                stack.start_engine(role, Model.PACED)
            stack.wait_for_engines()
            story = Story(stack)
        with step("Each bystander sends the other's prompts"):
            others_hits, own_hits = story.cache_hits()
        with step("The noisy tenant leaves its streams early"):
            charge_error = story.charge_error()
        with step("Time its costly requests, at the usual size and at ten times it"):
            seconds = story.send_costly_requests(scale=1) | story.send_costly_requests(scale=10)
            for steps in (costly.JOURNAL_STEPS, 10 * costly.JOURNAL_STEPS):
                seconds[f"journal {steps}"] = round(costly.time_resume(stack.engines[Role.DECODE][0].url, steps), 2)
        with story.bystanders() as loads:
            wait_for_split_requests(loads[0])
            with step("It sends them beside the bystanders"):
                story.send_costly_requests(scale=10)
                seconds[f"n {MOST_SEQUENCES}, beside the bystanders"] = story.send_most_sequences()
            with step(f"And again while prefill is frozen for {FROZEN_SECONDS} s"):
                wait_for_split_requests(loads[0])
                quarantined_share = story.freeze_prefill()
            with step("And again as it thaws"):
                story.send_costly_requests(scale=1)
                wait_for_split_requests(loads[0])
        exchanges, hung_engines = list(itertools.chain(*loads)), story.count_hung_engines()
        stack.keep_logs = bool(hung_engines or count_failures(exchanges))
    figures: dict[str, object] = {
        "hung_engines": hung_engines,
        "failed_bystanders": count_failures(exchanges),
        "cross_tenant_cache_hits": others_hits,
        "wrong_answers": count_wrong_answers(exchanges),
        "charge_error": round(charge_error, 3),
        "failed_costly_requests": sum(each.status != 200 for each in story.sent),
        "quarantined_share": round(quarantined_share, 3),
        "own_cache_hits": own_hits,
        "fallbacks_while_frozen": sum(each.served.startswith("fallback") for each in exchanges),
        "bystander_requests": len(exchanges),
        "bystanders_longest_ttft": round(max(each.ttft for each in exchanges), 1),
        "costly_seconds": seconds,
    }
    return Verdict(figures, INVARIANTS)
