"""Names that the operator and the router must agree on: the API key's variable, and the series that pairing reads."""

API_KEY_VARIABLE = "KVPUSH_API_KEY"

HANDOFFS = "kvpush_router_handoffs"
PROBES = "kvpush_router_probes"
TRANSFER_SECONDS = "kvpush_router_transfer_seconds"
TRANSFER_TOKENS = "kvpush_router_transfer_tokens"

OK = "ok"  # the outcome of a handoff that worked
ENGINE_LOST = ("prefill_unreachable", "decode_unreachable")  # the outcomes that say nothing about a pair's link
