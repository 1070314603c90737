"""Tries an engine's and a router's ports as a caller with no key."""

import json
from contextlib import contextmanager

import zmq
from zmq.utils.monitor import recv_monitor_message

from kvpush_connector.internal_key import InternalKey
from kvpush_connector.secure_sockets import secure
from kvpush_lab.cluster import images

FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
CALLS = """
import json, sys, urllib.error, urllib.request, msgspec, zmq
def status(method, url):
    if method == "ZMQ":  # vLLM's handshake, whose answer lets a peer read and write the KV cache
        socket = zmq.Context().socket(zmq.REQ)
        socket.linger = 0
        socket.connect(url)
        socket.send(msgspec.msgpack.encode([b"get_meta_msg", 0, 0]))
        return 200 if socket.poll(500) else 403
    try:
        return urllib.request.urlopen(url, b"{}" if method == "POST" else None, timeout=9).status
    except urllib.error.HTTPError as error:
        return error.status
print(json.dumps([status(*each) for each in json.loads(sys.argv[1])]))
"""


@contextmanager
def stranger(kubectl):
    """Yields a function that makes calls from a pod in a namespace of its own, and returns their statuses."""
    kubectl("create", "namespace", "strangers")
    there = kubectl.within("strangers")
    try:
        there("create", "serviceaccount", "nobody")
        container = {"name": "a", "image": f"{images.KVPUSH_REPOSITORY}:{images.KVPUSH_TAG}"}
        spec = {"containers": [container], "serviceAccountName": "nobody", "terminationGracePeriodSeconds": 0}
        there.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stranger"}, "spec": spec})
        there("wait", "--for=condition=Ready", "pod/stranger", "--timeout=60s")
        yield lambda *calls: json.loads(there("exec", "stranger", "--", "python3", "-c", CALLS, json.dumps(calls)))
    finally:
        kubectl("delete", "namespace", "strangers", "--wait=false")


def shakes_hands(host, port, key=None):
    """Whether a ZeroMQ port admits a caller with that key. A port where nothing listens fails the test."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        secure(socket, is_server=False, key=key)
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | FAILED) as monitor:
            socket.connect(f"tcp://{host}:{port}")
            assert monitor.poll(10_000)
            event = recv_monitor_message(monitor)["event"]
            socket.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def assert_side_channel_is_closed(identity, key):
    where = identity["side_channel_host"], identity["side_channel_port"]
    assert [shakes_hands(*where, each) for each in (None, InternalKey("x" * 32), key)] == [False, False, True]
