"""Starts copies of a resource's routers on loopback, with its settings but without its keys and quotas."""

import asyncio
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from kvpush_capacity.bench.clients import child
from kvpush_capacity.bench.protocol import Setup, System
from kvpush_capacity.errors import CapacityError

START_SECONDS, POLL_SECONDS = 120, 0.2
# These say who may come in, and how. None of them changes where a request is put.
DOOR_FLAGS = (
    *("--host", "--port", "--monitoring-port", "--tls-cert-file", "--tls-key-file", "--api-key-file", "--tenant-keys"),
    *("--tenant-tokens-per-minute", "--tenant-max-concurrent-requests", "--log-level"),
)


@dataclass(frozen=True)
class Routers:
    urls: list[str]
    process_ids: list[int]
    keys: dict[str, str]  # by tenant


def args_for(system: System, args: Sequence[str]) -> list[str]:
    """A later flag overrules an earlier one."""
    kept = [each for each in args if each.partition("=")[0] not in DOOR_FLAGS]
    return [*kept, *["--roles=Fixed"] * (system is System.FIXED), "--log-level=error"]


@asynccontextmanager
async def started_routers(system: System, setup: Setup, http: aiohttp.ClientSession) -> AsyncIterator[Routers]:
    """Yields once each has warmed its pairs."""
    async with AsyncExitStack() as stack:
        folder, keys = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for tenant in setup.tenants:
            keys[tenant] = secrets.token_hex()
            (folder / tenant).write_text(keys[tenant])
        command = [sys.executable, "-m", "kvpush_cli", "router", *args_for(system, setup.router_args)]
        command += [f"--tenant-keys={folder}"] * bool(keys)
        ports = _free_ports(setup.routers)
        processes = [await stack.enter_async_context(child(*command, f"--port={port}")) for port in ports]
        routers = Routers([f"http://127.0.0.1:{port}" for port in ports], [each.pid for each in processes], keys)
        try:
            async with asyncio.timeout(START_SECONDS):
                for url, process in zip(routers.urls, processes, strict=True):
                    await _until_healthy(http, url, process)
        except TimeoutError:
            raise CapacityError(f"its copies of the routers did not start in {START_SECONDS} s") from None
        yield routers


async def _until_healthy(http: aiohttp.ClientSession, url: str, process: asyncio.subprocess.Process) -> None:
    while process.returncode is None:
        with suppress(aiohttp.ClientError):
            async with http.get(f"{url}/health") as response:
                if response.ok:
                    return
        await asyncio.sleep(POLL_SECONDS)
    raise CapacityError(f"its copy of a router ended with status {process.returncode}")


def _free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in listeners]
    for each in listeners:
        each.close()
    return ports
