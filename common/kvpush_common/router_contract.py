"""What the operator and the router must agree on: the API key's variable, a router's account, and pairing's series."""

from enum import StrEnum

import msgspec

API_KEY_VARIABLE = "KVPUSH_API_KEY"
ACCOUNT_ROUTE = "/kvpush/account"

HANDOFFS = "kvpush_router_handoffs"
PROBES = "kvpush_router_probes"
TRANSFER_SECONDS = "kvpush_router_transfer_seconds"
TRANSFER_TOKENS = "kvpush_router_transfer_tokens"

OK = "ok"  # the outcome of a handoff that worked
ENGINE_LOST = ("prefill_unreachable", "decode_unreachable")  # the outcomes that say nothing about a pair's link


class Contact(StrEnum):
    """How an endpoint answered a router's last poll."""

    SERVING = "serving"
    UNWELL = "unwell"  # it answered, and reported a problem
    SILENT = "silent"


class Account(msgspec.Struct, frozen=True):
    """What one router says at `ACCOUNT_ROUTE` about its own ability to serve."""

    refusal: str | None = None  # why a request that should be split would get 503 now
    endpoints: dict[str, Contact] = {}  # by URL: those that it lists, and has polled
