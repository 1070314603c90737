"""Finds the engines, in a cluster or at given addresses, and has each chosen pair checked."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from rich.console import Console
from rich.text import Text

from kvpush_cli.exits import CommandError, NoSuchResource, explain, fail
from kvpush_cli.port_forward import forwarded
from kvpush_cli.verify.choices import possible_pairs, sample_pairs, unpaired
from kvpush_cli.verify.report import Report, draw, summarise
from kvpush_common import kinds, labels
from kvpush_common.kube import TRANSIENT_ERRORS, KubeError, connect
from kvpush_common.plan import Plan, config_map_name, read_plan
from kvpush_common.verify.checker import Checker, PairResult
from kvpush_common.verify.engines import Client, Engine, EngineFailed
from kvpush_connector.contract import EndpointName, Role
from kvpush_operator.engines import Endpoint, endpoints_of, engines_of
from kvpush_operator.pairing.pool import Pair
from kvpush_operator.views.pods import Pod


@dataclass(frozen=True)
class Limits:
    pairs: int
    prompt_tokens: int
    request_seconds: float


def verify_resource(name: str, namespace: str | None, limits: Limits, as_json: bool) -> None:
    _run(lambda stack: _verify_resource(stack, name, namespace, limits), as_json)


def verify_engines(urls: Mapping[str, Role], limits: Limits, as_json: bool) -> None:
    _run(lambda stack: _verify_engines(stack, urls, limits), as_json)


def _run(verify: Callable[[AsyncExitStack], Awaitable[Report]], as_json: bool) -> None:
    async def run() -> Report:
        async with AsyncExitStack() as stack:
            return await verify(stack)

    try:
        report = asyncio.run(run())
    except (CommandError, EngineFailed, *TRANSIENT_ERRORS) as error:
        fail(explain(error))
    if as_json:
        print(json.dumps(summarise(report), indent=2))
    else:
        console = Console(highlight=False)
        console.width = console.width if console.is_terminal else 200
        console.print(draw(report))
    if not report.passed:
        raise SystemExit(1)


async def _verify_resource(stack: AsyncExitStack, name: str, given_namespace: str | None, limits: Limits) -> Report:
    kube = await stack.enter_async_context(connect())
    namespace = given_namespace or kube.namespace
    if await kube.get(kinds.INFERENCE, namespace, name) is None:
        raise NoSuchResource(name, namespace)
    listed, _ = await kube.list(kinds.POD, namespace, labelSelector=f"{labels.INSTANCE}={name}")
    pods = [Pod.parse(manifest) for manifest in listed]
    ready: dict[str, Endpoint] = {each.name: each for each in endpoints_of(pod for pod in pods if pod.is_ready)}
    pairs = possible_pairs(ready.values())
    if not pairs:
        raise CommandError(f"{name} has no ready prefill and decode engines that can pair. See: kvpush status {name}")
    plan = read_plan(await kube.get(kinds.CONFIG_MAP, namespace, config_map_name(name))) or Plan()
    engines: dict[str, Engine] = {}

    async def reach(endpoint: str) -> Engine:
        if endpoint not in engines:
            pod, port = ready[endpoint].pod, ready[endpoint].port
            try:
                connector = await stack.enter_async_context(forwarded(kube, namespace, pod, port))
            except TRANSIENT_ERRORS as error:
                if isinstance(error, KubeError) and error.status in (401, 403):
                    raise
                raise EngineFailed(f"{pod} cannot be reached: {str(error) or 'its node did not answer'}.") from error
            session = await _session(stack, limits, connector)
            engines[endpoint] = await Engine.identify(Client(endpoint, "http://engine", session))
        return engines[endpoint]

    in_use = {pair for pair, planned in plan.pairs().items() if planned.weight}
    paired = {name for pair in pairs for name in pair}
    left_out = [each.name for each in engines_of(pods) if paired.isdisjoint(one.name for one in each.endpoints)]
    return await _check(pairs, in_use, reach, limits, sorted(left_out))


async def _verify_engines(stack: AsyncExitStack, urls: Mapping[str, Role], limits: Limits) -> Report:
    session = await _session(stack, limits)
    engines = {url: await Engine.identify(Client(url, url, session)) for url in urls}
    endpoints = []
    for url, engine in engines.items():
        identity = engine.identity
        if identity.role is not urls[url]:
            raise CommandError(f"{url} is a {identity.role} engine, and was given as --{urls[url]}")
        key = f"{identity.connector}/{identity.pairing_key}"
        endpoints.append(Endpoint(EndpointName(url), identity.role, key, identity.topology))
    pairs = possible_pairs(endpoints)
    if alone := unpaired(urls, pairs):
        why = "no engine of the other role has the same connector, pairing key and zone"
        raise CommandError(f"{', '.join(alone)} cannot be checked: {why}")

    async def reach(url: str) -> Engine:
        return engines[url]

    return await _check(pairs, (), reach, limits, [])


async def _check(
    pairs: list[Pair],
    in_use: Collection[Pair],
    reach: Callable[[str], Awaitable[Engine]],
    limits: Limits,
    left_out: list[str],
) -> Report:
    began, checker, results = time.monotonic(), Checker(limits.prompt_tokens), []
    chosen = sample_pairs(pairs, in_use, limits.pairs, random.Random())
    for number, (prefill, decode) in enumerate(chosen, 1):
        with Console(stderr=True).status(Text(f"Checking pair {number} of {len(chosen)}: {prefill} → {decode}")):
            try:
                results.append(await checker.check(await reach(prefill), await reach(decode)))
            except EngineFailed as failure:
                results.append(PairResult(prefill, decode, str(failure)))
    return Report(results, len(pairs), time.monotonic() - began, left_out)


async def _session(
    stack: AsyncExitStack, limits: Limits, connector: aiohttp.BaseConnector | None = None
) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=limits.request_seconds)
    return await stack.enter_async_context(aiohttp.ClientSession(connector=connector, timeout=timeout))
