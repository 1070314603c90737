"""The commands that an engine's API server sends to its own engine core, where the handoffs are."""

import asyncio

import msgspec
import zmq
import zmq.asyncio

from kvpush_connector.cache_report import CacheReport, HandOver
from kvpush_connector.contract import ContainerEnded, Progress
from kvpush_connector.load_report import LoadReport
from kvpush_connector.secure_sockets import secure

COMMAND = b"kvpush-command/1"
TIMEOUT_SECONDS = 2


class GetStatus(msgspec.Struct, tag=True):
    handoff: str | None = None
    wants_load: bool = False
    cache_version: int | None = None  # asks for the cache's changes since then


class Release(msgspec.Struct, tag=True):
    handoff: str


Command = GetStatus | Release | ContainerEnded | HandOver


class CoreStatus(msgspec.Struct):
    """The core's answer to every command."""

    starved_seconds: float | None = None  # for how long quarantine has left the engine no room to work
    stuck_seconds: float | None = None  # for how long a rank has been stuck inside NIXL
    progress: Progress = Progress.UNKNOWN  # of the handoff that was asked about
    hung_seconds: float | None = None  # for how long its steps have been overdue
    load: LoadReport | None = None
    cache: CacheReport | None = None
    moves_prefixes: bool = False
    has_tier: bool = False


def address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


async def command_core(host: str, port: int, command: Command) -> CoreStatus | None:
    """Sends one command. Returns None if the core does not answer in time."""
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as socket:
        socket.ipv6, socket.linger = ":" in host, 0
        secure(socket, is_server=False)
        socket.connect(address(host, port))
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await socket.send_multipart([COMMAND, msgspec.msgpack.encode(command)])
                return msgspec.msgpack.decode(await socket.recv(), type=CoreStatus)
        except TimeoutError:
            return None
