"""The names that the operator and the router share: the series that one reads of the other, and its key."""

API_KEY_VARIABLE = "KVPUSH_API_KEY"

HANDOFFS = "kvpush_router_handoffs"
PROBES = "kvpush_router_probes"
TRANSFER_SECONDS = "kvpush_router_transfer_seconds"
TRANSFER_TOKENS = "kvpush_router_transfer_tokens"

OK = "ok"  # the outcome of a handoff that worked
