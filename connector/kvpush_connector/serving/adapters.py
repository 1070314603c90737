"""Keeps one endpoint's LoRA adapters as the spec asks, while it serves.

A version that is replaced or removed is *retired*. It is no longer listed, but a router may still ask for it by its
digest. So a request has one version from its prefill to its end, even if it is resumed elsewhere.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NoReturn

import aiohttp
import msgspec
from msgspec.structs import replace
from yarl import URL

from kvpush_connector import contract
from kvpush_connector.adapter_report import MOST_ADAPTERS, RETIRED_SECONDS, Adapter, WantedAdapter
from kvpush_connector.files.adapters import FETCHED_ROUTE, LOOK_SECONDS, folder_of, wanted_adapters
from kvpush_connector.internal_key import engines_key
from kvpush_connector.vllm_adapter.lora import Lora

log = logging.getLogger("vllm.kvpush")

ASK_SECONDS = 5
MOST_RETIRED = 2 * MOST_ADAPTERS
asked_version = ContextVar("asked_version", default="")


class Adapters:
    def __init__(self, lora: Lora) -> None:
        self._lora, self._wanted = lora, wanted_adapters()
        self._current: dict[str, Adapter] = {}  # by name, like the next
        self._failed: dict[str, Adapter] = {}
        self._retired_at: dict[Adapter, float] = {}
        self._refused: dict[Adapter, str] = {}  # by vLLM, which would do so again
        self._task = asyncio.create_task(self._keep_current())

    def report(self) -> tuple[Adapter, ...]:
        def state(wanted: WantedAdapter) -> Adapter:
            if self._lora.is_taken(wanted.name):  # at once, or the requests for that name would wait for it
                return Adapter(wanted.name, wanted.origin, problem="the model, or --lora-modules, has that name")
            failed = self._failed.get(wanted.name)
            return failed if failed and failed.origin == wanted.origin else Adapter(wanted.name, wanted.origin)

        loaded = {(each.name, each.origin) for each in self._current.values()}
        missing = (state(each) for each in self._wanted if (each.name, each.origin) not in loaded)
        return (*self._current.values(), *self._retired_at, *missing)

    def holds(self, version: str) -> bool:
        return version in self._held

    @property
    def _held(self) -> set[str]:
        return {each.version for each in (*self._current.values(), *self._retired_at)}

    async def _keep_current(self) -> NoReturn:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=ASK_SECONDS)) as session:
            while True:
                try:
                    self._wanted = wanted_adapters()
                    await self._converge(await _fetched_on_every_pod(session, self._held) if self._wanted else [])
                except Exception as error:  # a pod's file server may be slow to start
                    log.debug("kvpush: could not follow the adapters: %r", error)
                await asyncio.sleep(LOOK_SECONDS)

    async def _converge(self, fetched: Sequence[Adapter]) -> None:
        origins = {each.name: each.origin for each in self._wanted if not self._lora.is_taken(each.name)}
        for name in self._current.keys() - origins.keys():
            self._retire(name)
        self._refused = {each: why for each, why in self._refused.items() if each in fetched}
        for each in (each for each in fetched if origins.get(each.name) == each.origin):
            if each.version and each not in self._refused and self._current.get(each.name) != each:
                await self._load(each)
        problems = {each: each.problem or self._refused.get(each) for each in fetched}
        self._failed = {
            each.name: Adapter(each.name, each.origin, problem=why) for each, why in problems.items() if why
        }
        for each, at in list(self._retired_at.items()):
            if time.monotonic() - at > RETIRED_SECONDS or len(self._retired_at) > MOST_RETIRED:
                del self._retired_at[each]
                self._lora.forget(each.name, each.version)

    async def _load(self, adapter: Adapter) -> None:
        try:
            await self._lora.load(adapter.name, adapter.version, folder_of(adapter.version))
        except Exception as error:  # vLLM passes on whatever its ranks raise
            self._refused[adapter] = " ".join(str(error).split())[:500]
            log.warning("kvpush: adapter %r was refused: %s", adapter.name, self._refused[adapter])
            return
        if adapter.name in self._current:
            self._retire(adapter.name)
        own = adapter.name, adapter.version
        self._retired_at = {each: at for each, at in self._retired_at.items() if (each.name, each.version) != own}
        self._current[adapter.name] = adapter
        self._lora.offer(*own)
        log.info("kvpush: adapter %r is version %s", *own)

    def _retire(self, name: str) -> None:
        self._retired_at[replace(self._current.pop(name), is_retired=True)] = time.monotonic()
        self._lora.withdraw(name)


async def _fetched_on_every_pod(session: aiohttp.ClientSession, held: set[str]) -> list[Adapter]:
    """Each rank reads an adapter from its own pod's disk. Also returns those that have failed on any pod."""

    async def ask(address: str) -> list[Adapter]:
        url = URL.build(scheme="http", host=address, port=contract.files_port(), path=FETCHED_ROUTE)
        headers = key.headers_for(address) if (key := engines_key()) else {}
        async with session.get(url % {"held": list(held)}, headers=headers, raise_for_status=True) as response:
            return msgspec.json.decode(await response.read(), type=list[Adapter])

    addresses = span.addresses if (span := contract.own_span()) else contract.side_channel()[:1]
    lists = await asyncio.gather(*map(ask, addresses))
    return list({each: None for own in lists for each in own if each.problem or all(each in it for it in lists)})
