"""A kubelet device plugin that hands out a node's EFA devices, as AWS's does. The devices carry nothing.

So a pod sees exactly the devices that it asked for, and the launcher's fabric check has something to count.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from kvpush_operator.api.profiles import EFA_RESOURCE

FOLDER = Path("/var/lib/kubelet/device-plugins")
SOCKET = "efa.sock"
REGISTER_SECONDS = 120


def serve_efas(count: int) -> grpc.Server:
    """Starts the plugin, and returns once the kubelet knows of it. It serves for as long as the result is kept."""

    def list_and_watch(request: bytes, context: object) -> Iterator[bytes]:
        yield b"".join(_field(1, _message(f"uverbs{number}", "Healthy")) for number in range(count))
        threading.Event().wait()

    def allocate(request: bytes, context: object) -> bytes:
        def devices(container: bytes) -> bytes:
            names = (name.decode() for name in _items(container))
            return b"".join(_field(3, _message(f"/dev/infiniband/{name}", "/dev/null", "rw")) for name in names)

        return b"".join(_field(1, devices(container)) for container in _items(request))

    calls = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", calls)])
    with grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock", [("grpc.default_authority", "localhost")]) as kubelet:
        grpc.channel_ready_future(kubelet).result(REGISTER_SECONDS)  # it empties the folder as it starts
        server.add_insecure_port(f"unix://{FOLDER}/{SOCKET}")
        server.start()
        register = kubelet.unary_unary("/v1beta1.Registration/Register")
        register(_message("v1beta1", SOCKET, EFA_RESOURCE), timeout=REGISTER_SECONDS)
    return server


# These messages hold only strings and other messages, which protobuf writes as a number, a length and the bytes.


def _field(number: int, content: bytes) -> bytes:
    high, low = divmod(len(content), 128)
    return bytes([number << 3 | 2, *([low | 128, high] if high else [low])]) + content


def _message(*strings: str) -> bytes:
    return b"".join(_field(number, text.encode()) for number, text in enumerate(strings, 1))


def _items(message: bytes) -> Iterator[bytes]:
    """Decodes the items of a protobuf message that has one repeated field."""
    while message:
        start, length = (3, message[1] - 128 + 128 * message[2]) if message[1] >= 128 else (2, message[1])
        yield message[start : start + length]
        message = message[start + length :]
