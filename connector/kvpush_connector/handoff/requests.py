"""Reads the transfer parameters that a request came with."""

import re

import msgspec

from kvpush_connector.handoff.messages import Host, Name, Peer, Port, Ranks

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")  # which vLLM adds to the id that a request came with


class PrefillParams(msgspec.Struct):
    handoff_id: Name | None = None
    decode_has_leg: bool = False  # decode's leg does not wait for prefill's answer, so prefill may wait for decode


class DecodeParams(msgspec.Struct):
    remote_engine_id: Name
    remote_host: Host
    remote_port: Port
    tp_size: Ranks
    pp_size: Ranks = 1
    handoff_id: Name | None = None
    local_below: int = 0  # with fewer uncached tokens than this, decode computes them itself
    first_token: bool = False  # the router can recover if the handoff fails after the answer has begun

    @property
    def prefill(self) -> Peer:
        return Peer(self.remote_engine_id, self.remote_host, self.remote_port, self.tp_size, self.pp_size)


def handoff_id(params: PrefillParams | DecodeParams, request_id: str) -> str:
    """Returns the id that the router gave. Without one it uses the request's, as vLLM's stock connector does."""
    return msgspec.convert(params.handoff_id or _RANDOM_SUFFIX.sub("", request_id), Name)
