"""The process that serves a pod's files to its peers, and fetches its adapters.

It shares no thread or lock with vLLM, and runs at the lowest priority, so that a copy takes no CPU that vLLM wants.
"""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvpush_connector import contract, start_stage
from kvpush_connector.contract import Start
from kvpush_connector.files import listing
from kvpush_connector.files.adapters import FETCHED_ROUTE, AdapterFiles
from kvpush_connector.files.listing import File, Offer
from kvpush_connector.internal_key import TOKEN_HEADER, engines_key
from kvpush_connector.lone_server import PR_SET_PDEATHSIG

LOWEST_PRIORITY, RESTART_SECONDS = 19, 5
MOST_COPIERS = 4  # pods at a time, so that a scale-up does not queue on one peer. The others go elsewhere


class FileServer:
    def __init__(self, address: str) -> None:
        self._address, self._adapters = address, AdapterFiles()
        self._offered: dict[str, Path] = {}  # by hash. No other file can be asked for
        self._copiers: dict[asyncio.Transport, str | None] = {}  # the address at the other end of each connection

    async def run(self) -> None:
        app = web.Application(middlewares=[self._check_token])
        app.router.add_get(contract.START_ROUTE, self._start)
        app.router.add_get(listing.WEIGHTS_ROUTE, self._weights)
        app.router.add_get(listing.CACHES_ROUTE, partial(self._offer, listing.cache_files))
        app.router.add_get(listing.FILE_ROUTE + "{hash}", self._file)
        app.router.add_get(FETCHED_ROUTE, self._fetched)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, self._address, contract.files_port()).start()
        await self._adapters.keep_current()

    @web.middleware
    async def _check_token(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (key := engines_key()) and not key.opens(self._address, request.headers.get(TOKEN_HEADER, "")):
            raise web.HTTPForbidden
        return await handler(request)

    async def _start(self, _: web.Request) -> web.Response:
        note = start_stage.read_note()
        percent = await asyncio.to_thread(_percent_downloaded, *note.download) if note.download else note.percent
        return _as_json(Start(note.stage, percent))

    async def _weights(self, request: web.Request) -> web.Response:
        repository, commit = request.query.get("repository", ""), request.query.get("commit", "")
        is_named = re.fullmatch(listing.REPOSITORY, repository) and re.fullmatch(contract.COMMIT, commit)
        return await self._offer(partial(listing.weights_files, repository, commit) if is_named else list, request)

    async def _offer(self, find: Callable[[], Iterable[tuple[File, Path]]], request: web.Request) -> web.Response:
        found, cache_key = await asyncio.to_thread(lambda: (dict(find()), listing.cache_key()))
        self._offered |= {file.hash: path for file, path in found.items()}
        body = msgspec.json.encode(Offer(list(found), cache_key, listing.own_kind()))
        signed = {listing.SIGNATURE_HEADER: listing.signature(engines_key(), request.raw_path, body)}
        return web.Response(body=body, headers=signed, content_type="application/json")

    async def _file(self, request: web.Request) -> web.FileResponse:
        if (path := self._offered.get(request.match_info["hash"])) is None:
            raise web.HTTPNotFound
        self._copiers = {each: pod for each, pod in self._copiers.items() if not each.is_closing()}
        if len({*self._copiers.values(), request.remote}) > MOST_COPIERS or not request.transport:
            raise web.HTTPServiceUnavailable
        self._copiers[request.transport] = request.remote
        return web.FileResponse(path)

    async def _fetched(self, request: web.Request) -> web.Response:
        self._adapters.keep(request.query.getall("held", ()))
        return _as_json(self._adapters.fetched)


def _as_json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _percent_downloaded(repository: str, commit: str) -> int | None:
    """Goes by the blocks on disk, since a download may lay its file out in advance."""
    if not (sizes := _sizes_on_hub(repository, commit)):
        return None
    done = dict.fromkeys(sizes, 0)
    for path in (listing.repository_folder(repository) / "blobs").glob("*"):
        if (name := path.name.partition(".")[0]) in sizes:
            with contextlib.suppress(OSError):  # it has just been renamed
                done[name] = min(sizes[name], 512 * path.stat().st_blocks)
    return 100 * sum(done.values()) // sum(sizes.values())


@cache
def _sizes_on_hub(repository: str, commit: str) -> dict[str, int]:
    """Returns the size of each file of weights, by its hash. Mistral's repositories have them all twice."""
    from huggingface_hub import RepoFile, list_repo_tree

    try:
        files = [each for each in list_repo_tree(repository, revision=commit) if isinstance(each, RepoFile)]
    except Exception:  # the status then shows no percentage
        return {}
    shards = [each for each in files if each.path.endswith(".safetensors")]
    shards = [each for each in shards if each.path.startswith("consolidated")] or shards
    return {each.lfs.sha256: each.size for each in shards if each.lfs}


def main() -> None:
    """It serves from a child, which it starts again if that ends. Neither outlives the launcher."""
    end_with_parent = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL)
    end_with_parent()
    os.nice(LOWEST_PRIORITY)
    while os.fork():
        os.wait()
        time.sleep(RESTART_SECONDS)
    end_with_parent()
    asyncio.run(FileServer(contract.side_channel()[0]).run())


if __name__ == "__main__":
    main()
