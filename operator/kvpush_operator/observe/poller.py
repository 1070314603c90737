"""All that the operator reads from pods, as typed reports.

Each method asks its pods at once, and never raises for a pod's fault. One that gives no good answer in time is left out
of the result, or is None there.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kvpush_common.router_contract import REPORT_ROUTE, RouterReport
from kvpush_connector.contract import FILES_PORT, IDENTITY_ROUTE, METRICS_ROUTE, START_ROUTE, Identity, Start
from kvpush_connector.load_report import LOAD_QUERY
from kvpush_operator.engines import Endpoint, Engine, endpoints_of
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.pod_client import MOST_JSON_BYTES, Allowance, PodClient
from kvpush_operator.plan.repairs import Gauges
from kvpush_operator.views.pods import Pod

IDENTITY_RETRY_SECONDS = 15
MOST_METRICS_BYTES = 8 * 2**20  # of one page
MOST_BYTES_IN_A_SCRAPE = 64 * 2**20

T = TypeVar("T")


class Scrape(NamedTuple):
    """The metrics of one resource, by the name of a router's pod or of an endpoint."""

    pages: dict[str, str | None]  # as text, since their counters are too many to parse on the event loop
    gauges: dict[str, Gauges]


@dataclass
class Poller:
    client: PodClient
    reconcile_after: Callable[[Key, float], None]
    _identities: dict[Key, dict[str, Identity]] = field(default_factory=dict)  # by run, like the next
    _next_try: dict[Key, dict[str, float]] = field(default_factory=dict)

    async def router_reports(self, key: Key, routers: Iterable[Pod]) -> dict[str, RouterReport]:
        """The result is by pod uid."""
        urls = {pod.uid: pod.url for pod in routers}
        return await _ask_all(urls, lambda url: self.client.json(key, url + REPORT_ROUTE, RouterReport))

    async def loads(self, key: Key, endpoints: Iterable[Endpoint]) -> dict[str, Identity]:
        """Returns each endpoint's identity with its load report, by its name."""
        urls: dict[str, str | None] = {each.name: each.url for each in endpoints}
        return await _ask_all(urls, lambda url: self.client.json(key, f"{url}{IDENTITY_ROUTE}?{LOAD_QUERY}", Identity))

    async def starts(self, key: Key, pods: Iterable[Pod]) -> dict[str, Start]:
        """The result is by pod uid."""
        urls = {pod.uid: pod.url_at(FILES_PORT) for pod in pods}
        return await _ask_all(urls, lambda url: self.client.json(key, url + START_ROUTE, Start))

    async def healthy(self, key: Key, pods: Iterable[Pod]) -> set[str]:
        """Returns the uids of those that pass their health check."""
        urls = {pod.uid: pod.url for pod in pods}
        return set(await _ask_all(urls, lambda url: self.client.page(key, f"{url}/health", MOST_JSON_BYTES)))

    async def scrape(self, key: Key, pods: Sequence[Pod]) -> Scrape:
        """Gives up on the rest of the pages when they have filled the allowance."""
        urls = {pod.name: pod.url and f"{pod.url}/metrics" for pod in pods if pod.is_router}
        urls |= {each.name: each.url and f"{each.url}{METRICS_ROUTE}" for each in endpoints_of(pods)}
        allowance, routers = Allowance(MOST_BYTES_IN_A_SCRAPE), {pod.name for pod in pods if pod.is_router}
        bodies = await _ask_all(urls, lambda url: self.client.page(key, url, MOST_METRICS_BYTES, allowance))
        pages = {name: body.decode(errors="replace") for name, body in bodies.items()}
        gauges = {name: Gauges.parse(page) for name, page in pages.items() if name not in routers}
        return Scrape({name: pages.get(name) for name in urls}, gauges)

    async def identities(self, key: Key, engines: Iterable[Engine]) -> Mapping[str, Identity]:
        """Asks each engine once in each of its runs. One that does not answer is asked again by a later reconcile."""
        urls, now = {each.run: url for each in engines if (url := each.endpoints[0].url)}, time.monotonic()
        known = {run: identity for run, identity in self.last_identities(key).items() if run in urls}
        waiting = {run: at for run, at in self._next_try.get(key, {}).items() if run in urls and at > now}
        to_ask = {run: url for run, url in urls.items() if run not in known and run not in waiting}
        known |= await _ask_all(to_ask, lambda url: self.client.json(key, url + IDENTITY_ROUTE, Identity))
        waiting |= dict.fromkeys(to_ask.keys() - known.keys(), now + IDENTITY_RETRY_SECONDS)
        if waiting:
            self.reconcile_after(key, min(waiting.values()) - now + 1)
        self._identities[key], self._next_try[key] = known, waiting
        return known

    def last_identities(self, key: Key) -> Mapping[str, Identity]:
        return self._identities.get(key, {})

    def forget(self, key: Key) -> None:
        self._identities.pop(key, None)
        self._next_try.pop(key, None)


async def _ask_all(urls: Mapping[str, str | None], ask: Callable[[str], Awaitable[T | None]]) -> dict[str, T]:
    """A pod that has no address yet has no URL."""
    asked = {name: url for name, url in urls.items() if url}
    answers = await asyncio.gather(*map(ask, asked.values()))
    return {name: answer for name, answer in zip(asked, answers, strict=True) if answer is not None}
