"""A request's `kv_transfer_params`, which are the protocol between a router and an engine.

The names without a comment are vLLM's own, so its stock connectors read them too. An engine ignores a name that it
does not know. Engines outlive upgrades, so none may change.
"""

import re
from typing import Annotated, Self

import msgspec

from kvpush_connector.contract import EndpointName, Identity
from kvpush_connector.handoff.messages import Anchors, Name, Peer

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")  # which vLLM adds to the id that a request came with


class PushTime(msgspec.Struct, frozen=True, array_like=True):
    """How long a large push to one peer has had its link."""

    peer: EndpointName
    tokens: Annotated[int, msgspec.Meta(gt=0)]
    seconds: Annotated[float, msgspec.Meta(gt=0)]
    number: int  # rises with each push that ends. It is 0 for one that is still running


class TransferParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    # In any request.
    goes_first: bool = False  # ahead of the requests that wait on the engine
    leaves_slots: bool = False  # the engine has tenants, so it keeps some slots for the requests that go first
    journal: object = None  # the steps from which to resume a stream. See `journal`
    anchors: Anchors | None = None  # see `cache_report`
    new_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # of its prompt, that is expected to miss
    prefix_from: Peer | None = None  # an endpoint that has more of the prompt cached. See `handoff.moves`

    # In both legs of a handoff.
    handoff_id: str | None = None  # ties them together
    transfer_id: str | None = None

    # In the prefill leg.
    do_remote_decode: bool = False
    decode_has_leg: bool = False  # decode's leg does not wait for prefill's answer, so prefill may wait for decode
    gives_up_copy: bool = False  # once decode has the KV, prefill evicts it before any other

    # In the decode leg, and in prefill's answer.
    do_remote_prefill: bool = False
    remote_request_id: str | None = None
    remote_engine_id: str | None = None
    remote_host: str | None = None
    remote_port: int | None = None
    tp_size: int | None = None
    pp_size: int | None = None

    # Only in the decode leg.
    local_below: int = 0  # with fewer uncached tokens than this, decode computes them itself
    first_token: bool = False  # decode may send prefill's token before the KV has landed, since the router can recover
    remote_prefill_cached_tokens: int | None = None

    # Only in prefill's answer.
    transfer_mode: str | None = None
    pushes: tuple[PushTime, ...] = ()  # its latest, to all its peers

    # From an engine's API server to its core.
    resumed_tokens: list[int] | None = None  # the journal's tokens
    kv_wait: bool = False  # asks for a `KvWait`, which the core returns under this same name

    @classmethod
    def for_prefill(cls, handoff: str) -> Self:
        return cls(do_remote_decode=True, handoff_id=handoff, transfer_id=handoff)

    @classmethod
    def after_prefill(cls, handoff: str) -> Self:
        """Returns what the decode leg adds to a stock connector's own parameters, which are in prefill's answer."""
        return cls(handoff_id=handoff, transfer_id=handoff)

    @classmethod
    def pushed_from(cls, prefill: Identity) -> Self:
        """Returns prefill's address, to which `for_decode` adds the rest."""
        return cls(
            remote_engine_id=prefill.engine_id,
            remote_host=prefill.side_channel_host,
            remote_port=prefill.side_channel_port,
            tp_size=prefill.tensor_parallel_size,
            pp_size=prefill.pipeline_parallel_size,
        )

    def for_decode(self, handoff: str) -> "TransferParams":
        """Returns the decode leg's parameters for a push from this address. With them, it can leave at once."""
        return TransferParams(
            do_remote_prefill=True,
            handoff_id=handoff,
            transfer_id=handoff,
            remote_request_id=handoff,
            remote_engine_id=self.remote_engine_id,
            remote_host=self.remote_host,
            remote_port=self.remote_port,
            tp_size=self.tp_size,
            pp_size=self.pp_size,
        )

    def as_dict(self) -> dict[str, object]:
        """Returns those that are set. A journal stays as it is, since it may be JSON already."""
        plain: dict[str, object] = msgspec.to_builtins(msgspec.structs.replace(self, journal=None))
        return plain if self.journal is None else plain | {"journal": self.journal}

    # The rest is for engines, which trust no sender.

    def handoff(self, request_id: str) -> str:
        """Without an id from a router it is the request's, as in vLLM's stock connector. Raises ValueError."""
        return msgspec.convert(self.handoff_id or _RANDOM_SUFFIX.sub("", request_id), Name)

    def prefill(self) -> Peer:
        """Raises ValueError."""
        address = {"engine_id": self.remote_engine_id, "host": self.remote_host, "port": self.remote_port}
        stages = 1 if self.pp_size is None else self.pp_size
        return msgspec.convert(address | {"ranks": self.tp_size, "stages": stages}, Peer)
