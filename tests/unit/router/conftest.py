import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest

from kvpush_connector.contract import Connector, Role
from kvpush_lab.processes import free_port
from kvpush_router.main import serving
from kvpush_router.settings import Settings
from tests.support.scripted_engines import ScriptedEngine, shared_prefill_state


class Rig:
    """A real router, in this process, in front of scripted engines."""

    def __init__(self, stack):
        self._stack, self._prefilled = stack, shared_prefill_state()
        self.prefill, self.decode = [], []

    async def start(self, prefill=1, decode=1, connector=Connector.KV_PUSH, identity=None, launched=True, **settings):
        for role in [Role.PREFILL] * prefill + [Role.DECODE] * decode:
            engine = await self.add(role, connector, **identity or {})
            engine.identity = engine.identity if launched else None
        port = free_port()
        settings = Settings(
            port=port,
            connector=connector,
            **{"drain_seconds": 0.01, "min_remote_prefill_tokens": 0, "probes_per_minute": 0} | settings,
        )
        self._serving = await self._stack.enter_async_context(AsyncExitStack())
        self.router = await self._serving.enter_async_context(serving(settings))
        self.http = await self._stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))
        await self.announce(*self.prefill, *self.decode)
        return self

    async def stop_router(self):
        await self._serving.aclose()

    def at_end(self, clean_up):
        self._stack.callback(clean_up)

    async def add(self, role, connector=Connector.KV_PUSH, **identity):
        engines = getattr(self, role)
        engines.append(
            await ScriptedEngine(f"{role}-{len(engines)}", role, self._prefilled, connector, **identity).start()
        )
        self._stack.push_async_callback(engines[-1].stop)
        return engines[-1]

    async def announce(self, *engines):
        self.router.fleet.set_members({engine.url: engine.role for engine in engines})
        await self.until(lambda: self.router.fleet.settled)

    async def ask(self, path="/v1/completions", headers=None, **body):
        """The response, with its body in `.content_bytes`."""
        async with self.http.post(path, json={"prompt": "Hello"} | body, headers=headers) as response:
            response.content_bytes = await response.read()
            return response

    def metric(self, name, **labels):
        samples = (sample for family in self.router.metrics.registry.collect() for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"kvpush_router_{name}" and labels.items() <= s.labels.items())

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def until_idle(self):
        await self.until(lambda: not any(e.requests or e.handoff_tokens for e in self.router.fleet.usable))


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        yield Rig(stack)
