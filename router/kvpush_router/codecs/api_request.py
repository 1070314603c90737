"""A client's request, once its body has been parsed. It makes the body of each leg."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw

from kvpush_connector.handoff.messages import Anchors
from kvpush_router.codecs.base import Json
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.isolation import owned_id
from kvpush_router.codecs.parsing import Pieces, Summary, encode_fields, parse_body
from kvpush_router.codecs.routes import Route
from kvpush_router.scheduling.prefixes import NO_PREFIX


class ApiRequest:
    goes_first = False  # on its engines, because its tenant is owed service
    anchors: Anchors | None = None
    adapter_version = ""  # that its engines must use

    def __init__(
        self,
        route: Route,
        summary: Summary,
        shared: Pieces,
        client_id: str = "",
        target: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`shared` is the JSON of the fields that all legs share, with no braces. `headers` are for the engines."""
        self.codec, self.method, self.target = route.codec, route.method, target or route.path
        self.headers: Mapping[str, str] = headers or {}
        self.client_id, self.facts, self.is_streamed = client_id, summary.facts, summary.is_streamed
        self._leg_fields = {name: Raw(value) for name, value in summary.leg_fields.items()}
        self._shared, self.size = shared, sum(map(len, shared))

    @staticmethod
    def of(route: Route, raw: bytes) -> "ApiRequest":
        """Parses a body on the spot. Raises BadRequest."""
        summary, shared = parse_body(route.codec, raw, Envelope())
        return ApiRequest(route, summary, [b"".join(encode_fields(shared))])

    def prefill_body(self, attempt_id: str, transfer: Mapping[str, object]) -> Pieces:
        """The body that makes an engine compute the prompt and stop."""
        fields = self.codec.prefill_fields(self._leg_fields, owned_id(self.facts.tenant, attempt_id))
        return self._encode(fields, transfer)

    def answer_body(self, attempt_id: str, transfer: Mapping[str, object] | None = None) -> Pieces:
        """The body for the engine that answers the client."""
        fields = self.codec.answer_fields(self._leg_fields, owned_id(self.facts.tenant, attempt_id))
        return self._encode(fields, transfer)

    def forget_body(self) -> None:
        """Frees the body, once no further attempt can need it."""
        self._shared.clear()
        self.facts.prefix = NO_PREFIX

    def _encode(self, fields: Json, transfer: Mapping[str, object] | None) -> Pieces:
        if transfer:
            fields["kv_transfer_params"] = transfer
        comma = b"," if fields and any(self._shared) else b""
        return [b"{", *self._shared, comma + msgspec.json.encode(fields)[1:]]
