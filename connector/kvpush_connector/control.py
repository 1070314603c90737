"""How an engine's API server speaks to its own core, which holds the handoffs."""

import asyncio

import msgspec
import zmq
import zmq.asyncio

from kvpush_connector.contract import ContainerEnded, Progress

COMMAND = b"kvpush-command/1"
TIMEOUT_SECONDS = 2


class Ask(msgspec.Struct, tag=True):
    handoff: str | None = None


class Release(msgspec.Struct, tag=True):
    handoff: str


Command = Ask | Release | ContainerEnded


class Reply(msgspec.Struct):
    choked_seconds: float | None = None  # for how long quarantine has kept the engine from working
    quarantined_blocks: int = 0
    stuck_seconds: float | None = None  # for how long a rank has been stuck inside NIXL
    progress: Progress = Progress.UNKNOWN  # of the handoff that was asked about


def address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


async def command_core(host: str, port: int, command: Command) -> Reply | None:
    """None if the core does not answer."""
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as socket:
        socket.ipv6, socket.linger = ":" in host, 0
        socket.connect(address(host, port))
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await socket.send_multipart([COMMAND, msgspec.msgpack.encode(command)])
                return msgspec.msgpack.decode(await socket.recv(), type=Reply)
        except TimeoutError:
            return None
