"""Closes an engine's ZeroMQ ports to whoever lacks its internal key, and encrypts their traffic, with CurveZMQ.

A CURVE server never discloses its public key, and a client cannot connect without it. Both keys are made from the
internal key, so only its holders have either.
"""

import inspect
import traceback
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeAlias

import zmq
from zmq.utils import z85

from kvpush_connector.internal_key import InternalKey, engines_key

Socket: TypeAlias = "zmq.Socket[Any]"


def secure(socket: Socket, is_server: bool, key: InternalKey | None = None) -> None:
    """Call it before the socket binds or connects. The default key is the engine's own."""
    if key := key or engines_key():
        socket.curve_secretkey, public_key = _key_pair(key)
        if is_server:
            socket.curve_server = True
        else:
            socket.curve_publickey = socket.curve_serverkey = public_key


def secure_vllms_side_channel() -> None:
    """Secures every socket that vLLM's NIXL connectors open: their listener, and each end of a handshake.

    vLLM has no hook for that. The sockets are known by the module that opens them, which holds on any version.
    """
    if engines_key():
        for name, is_server in (("bind", True), ("connect", False)):
            setattr(zmq.Socket, name, _securing(getattr(zmq.Socket, name), is_server))


def _securing(open_socket: Callable[[Socket, str], object], is_server: bool) -> Callable[[Socket, str], object]:
    @wraps(open_socket)
    def secure_and_open(socket: Socket, addr: str) -> object:
        if addr.startswith("tcp://") and _is_called_by_nixl_connector():
            secure(socket, is_server)
        return open_socket(socket, addr)

    return secure_and_open


def _is_called_by_nixl_connector() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(each.startswith("vllm.") and "nixl" in each for each in modules)


@cache
def _key_pair(key: InternalKey) -> tuple[bytes, bytes]:
    secret = z85.encode(key.derive("curve"))
    return secret, zmq.curve_public(secret)
