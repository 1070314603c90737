"""Reaches an engine as `kubectl port-forward` does. That enters the pod from its node, so no NetworkPolicy stops it."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp

from kvpush_common import kinds
from kvpush_common.kube import Kube, KubeError

PROTOCOL = "v4.channel.k8s.io"  # each message starts with its channel, and each channel with two bytes for the port
DATA_CHANNEL = b"\0"
CONNECT_SECONDS = 15


@contextlib.asynccontextmanager
async def forwarded(kube: Kube, namespace: str, pod: str, port: int) -> AsyncIterator[aiohttp.BaseConnector]:
    """Yields an aiohttp connector whose every connection goes to that port of the pod.

    It passes through a socket in a private folder: an engine trusts whoever connects, and a TCP port would be open to
    every user of this machine.
    """

    async def open_tunnel() -> aiohttp.ClientWebSocketResponse:
        path = kinds.POD.path(namespace, pod) + "/portforward"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await kube.open_websocket(path, {"ports": str(port)}, PROTOCOL)
        except aiohttp.WSServerHandshakeError as error:
            advice = ": you need the rights get and create on pods/portforward" if error.status == 403 else ""
            message = f"the API server refused a port-forward with status {error.status}{advice}"
            raise KubeError(error.status, message) from None

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, aiohttp.ClientError, asyncio.CancelledError):
            async with await open_tunnel() as tunnel:
                ways = [asyncio.create_task(_send(reader, tunnel)), asyncio.create_task(_receive(tunnel, writer))]
                try:
                    await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for way in ways:
                        way.cancel()
                    await asyncio.gather(*ways, return_exceptions=True)

    await (await open_tunnel()).close()  # so that a refusal is reported with its cause
    with tempfile.TemporaryDirectory(prefix="kvpush-") as folder:
        socket = str(Path(folder, "engine"))
        with contextlib.closing(await asyncio.start_unix_server(relay, socket)):
            yield aiohttp.UnixConnector(socket)


async def _send(reader: asyncio.StreamReader, tunnel: aiohttp.ClientWebSocketResponse) -> None:
    while data := await reader.read(2**15):
        await tunnel.send_bytes(DATA_CHANNEL + data)


async def _receive(tunnel: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter) -> None:
    """Copies the pod's bytes to the client, until the pod hangs up or the kubelet reports an error."""
    opened = set()
    async for message in tunnel:
        if message.type is not aiohttp.WSMsgType.BINARY:
            return
        channel, data = message.data[:1], message.data[1:]
        if channel not in opened:
            opened.add(channel)
            data = data[2:]
        if data and channel != DATA_CHANNEL:
            return
        writer.write(data)
        await writer.drain()
