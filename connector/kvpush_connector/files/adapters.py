"""Fetches the adapters that a pod should have, each into a folder that is named after its content.

vLLM keys its cache by an adapter's path, and so does a handoff. So new weights under an old name never meet old KV.
"""

import asyncio
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import msgspec

from kvpush_connector import contract, weights
from kvpush_connector.adapter_report import RETIRED_SECONDS, Adapter, WantedAdapter

FETCHED_ROUTE = "/kvpush/adapters"  # GET: a list of `Adapter`. Each `held` in the query is a version to keep
LOOK_SECONDS, RETRY_SECONDS, FETCHERS = 0.5, 30, 8
FILES = re.compile(r"adapter_config\.json|(adapter_model|new_embeddings)\.(safetensors|bin|pt)")
PATTERNS = ["adapter_config.json", "adapter_model.*", "new_embeddings.*"]


def wanted_adapters() -> list[WantedAdapter]:
    """The operator writes them into an annotation of the pod, which the kubelet keeps current in a file."""
    try:
        return msgspec.json.decode(
            Path(os.environ[contract.ADAPTERS_FILE_VARIABLE]).read_bytes(), type=list[WantedAdapter]
        )
    except (KeyError, OSError, msgspec.DecodeError):
        return []


def folder_of(version: str) -> Path:
    return Path(os.environ[contract.ADAPTERS_FOLDER_VARIABLE], version)


class AdapterFiles:
    def __init__(self) -> None:
        self._fetched: dict[WantedAdapter, Adapter] = {}
        self._tasks: dict[WantedAdapter, asyncio.Task[None]] = {}
        self._wanted_at: dict[str, float] = {}  # when each folder last was, by its name
        self._turns = asyncio.Semaphore(FETCHERS)

    @property
    def fetched(self) -> list[Adapter]:
        """Those that have failed are listed too."""
        return list(self._fetched.values())

    def keep(self, versions: Iterable[str]) -> None:
        """An engine goes on with a version that is no longer wanted, if its successor is bad."""
        self._wanted_at |= {each: time.monotonic() for each in versions if each in self._wanted_at}

    async def keep_current(self) -> NoReturn:
        while True:
            wanted = wanted_adapters()
            for each in self._tasks.keys() - wanted:
                self._tasks.pop(each).cancel()
                self._fetched.pop(each, None)
            self._tasks |= {it: asyncio.create_task(self._keep_trying(it)) for it in wanted if it not in self._tasks}
            self._remove_unused(time.monotonic())
            await asyncio.sleep(LOOK_SECONDS)

    async def _keep_trying(self, wanted: WantedAdapter) -> None:
        while True:
            try:
                async with self._turns:
                    self._fetched[wanted] = await asyncio.to_thread(_fetch, wanted)
                return
            except Exception as error:  # each library has errors of its own
                problem = " ".join(f"{type(error).__name__}: {error}".split())[:500]
                self._fetched[wanted] = Adapter(wanted.name, wanted.origin, problem=problem)
            await asyncio.sleep(RETRY_SECONDS)

    def _remove_unused(self, now: float) -> None:
        """A rank reads an adapter again whenever it has evicted it, so the files outlast the last request by far."""
        in_use = {each.version for each in self.fetched}
        present = (each.name for each in folder_of("").glob("*"))
        self._wanted_at = {name: now if name in in_use else self._wanted_at.get(name, now) for name in present}
        for name, at in self._wanted_at.items():
            if now - at > 3 * RETIRED_SECONDS:
                shutil.rmtree(folder_of(name), ignore_errors=True)


def _fetch(wanted: WantedAdapter) -> Adapter:
    """It hashes the copy, since the source may be written to at any time."""
    with tempfile.TemporaryDirectory(dir=folder_of("")) as scratch:
        (draft := Path(scratch, "adapter")).mkdir()
        commit = _copy(wanted, draft)
        if not ((draft / "adapter_config.json").exists() and any(draft.glob("adapter_model.*"))):
            raise FileNotFoundError("it needs adapter_config.json and adapter_model.safetensors, as PEFT saves them")
        hashes = [weights.hash_of_file(each) for each in sorted(draft.iterdir())]
        version = hashlib.sha256(msgspec.json.encode(hashes)).hexdigest()[:16]
        try:
            draft.rename(folder_of(version))
        except OSError:
            if not folder_of(version).is_dir():
                raise
    return Adapter(wanted.name, wanted.origin, version, commit)


def _copy(wanted: WantedAdapter, draft: Path) -> str | None:
    """Returns the commit of one that is on the hub."""
    if wanted.source.startswith("s3://"):
        bucket, prefix = weights.bucket_and_prefix(wanted.source)
        for name in (name for name, _ in weights.list_objects(wanted.source) if FILES.fullmatch(name)):
            weights.s3_client().download_file(bucket, prefix + name, str(draft / name))
        return None
    is_on_hub = not wanted.source.startswith("/")
    folder = weights.snapshot(wanted.source, wanted.revision, None, PATTERNS) if is_on_hub else Path(wanted.source)
    for file in (each for each in folder.iterdir() if FILES.fullmatch(each.name)):
        shutil.copyfile(file, draft / file.name)
    return folder.name if is_on_hub else None
