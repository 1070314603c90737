"""Wires the operator together, and runs it until SIGTERM or until any part of it ends."""

import asyncio
import logging
from collections.abc import Sequence
from typing import NoReturn

import aiohttp
from aiohttp import web

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, connect
from kvpush_operator.runtime import watches
from kvpush_operator.runtime.applier import Applier
from kvpush_operator.runtime.cache import WATCHED_KINDS, Cache, Key
from kvpush_operator.runtime.obituaries import Obituaries
from kvpush_operator.runtime.pairing_loop import PairingLoop
from kvpush_operator.runtime.reconcile import Reconciler
from kvpush_operator.runtime.work_queue import WorkQueue

log = logging.getLogger(__name__)

WORKERS = 8
RESYNC_SECONDS = 300


async def run(image: str, namespaces: Sequence[str], port: int | None) -> None:
    async with connect() as kube, aiohttp.ClientSession() as session:
        cache, queue = Cache(), WorkQueue()
        applier = Applier(kube, cache)
        reconciler, obituaries = Reconciler(kube, cache, applier, image), Obituaries(cache, session)

        def on_change(key: Key, manifest: Manifest) -> None:
            queue.add(key)
            if manifest["kind"] == kinds.POD.name:
                obituaries.notice(key, manifest)

        await _resync(kube, cache, queue, namespaces)  # no plan may be made from half a picture
        health = await _serve_health(port) if port else None
        log.info("operator started", extra={"image": image, "namespaces": ",".join(namespaces) or "all"})
        loops = [
            *(queue.work(reconciler.reconcile) for _ in range(WORKERS)),
            _keep_in_sync(kube, cache, queue, namespaces),
            PairingLoop(kube, cache, applier, session).run(),
            obituaries.run(),
        ]
        # Made before kopf starts, which cancels every task that is younger than itself as it stops.
        tasks = [asyncio.create_task(loop) for loop in loops]
        stop = asyncio.Event()
        for task in tasks:
            task.add_done_callback(lambda _: stop.set())
        try:
            await watches.watch(kube, cache, on_change, namespaces, stop)
            for task in tasks:
                if task.done():
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if health:
                await health.cleanup()


async def _resync(kube: Kube, cache: Cache, queue: WorkQueue, namespaces: Sequence[str]) -> None:
    for namespace in namespaces or (None,):
        for kind in WATCHED_KINDS:
            cache.replace(kind, namespace, *await kube.list(kind, namespace, **watches.selectors(kind)))
    for key in cache.resources():
        queue.add(key)


async def _keep_in_sync(kube: Kube, cache: Cache, queue: WorkQueue, namespaces: Sequence[str]) -> NoReturn:
    while True:
        await asyncio.sleep(RESYNC_SECONDS)
        try:
            await _resync(kube, cache, queue, namespaces)
        except TRANSIENT_ERRORS as error:
            log.warning("resync failed", extra={"error": repr(error)})


async def _serve_health(port: int) -> web.AppRunner:
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application()
    app.router.add_get("/health", health)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=port).start()
    return runner
