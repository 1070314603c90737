"""Spreads chats over several processes, since one could not read the streams of a large fleet."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec

from kvpush_capacity.bench import chats
from kvpush_capacity.bench.chats import Chat
from kvpush_capacity.bench.protocol import Seen
from kvpush_capacity.errors import CapacityError

STOPPED = "a process that sends the load has stopped. It may have run out of memory"


class Clients:
    def __init__(self, processes: list[asyncio.subprocess.Process]) -> None:
        self.processes, self._waiting = processes, dict[int, asyncio.Future[Seen]]()

    async def send(self, chat: Chat) -> Seen:
        process = self.processes[chat.id % len(self.processes)]
        if process.returncode is not None:
            raise CapacityError(STOPPED)
        assert process.stdin
        seen = self._waiting[chat.id] = asyncio.Future[Seen]()
        process.stdin.write(msgspec.json.encode(chat) + b"\n")
        try:
            return await seen
        finally:
            del self._waiting[chat.id]

    async def read(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            number, seen = msgspec.json.decode(line, type=tuple[int, Seen])
            if (waiting := self._waiting.get(number)) and not waiting.done():
                waiting.set_result(seen)
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_exception(CapacityError(STOPPED))


@asynccontextmanager
async def started_clients(count: int) -> AsyncIterator[Clients]:
    async with AsyncExitStack() as stack:
        command = sys.executable, "-m", chats.__name__
        clients = Clients([await stack.enter_async_context(child(*command, has_pipes=True)) for _ in range(count)])
        for process in clients.processes:
            assert process.stdout
            await process.stdout.readline()
            stack.callback(asyncio.create_task(clients.read(process)).cancel)
        yield clients


@asynccontextmanager
async def child(*command: str, has_pipes: bool = False) -> AsyncIterator[asyncio.subprocess.Process]:
    pipe = asyncio.subprocess.PIPE if has_pipes else None
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def cpu_seconds(process_id: int) -> float:
    try:
        user, system = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[11:13]
    except FileNotFoundError:
        raise CapacityError("a copy of a router, or a client, has stopped. It may have run out of memory") from None
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
