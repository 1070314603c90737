"""The router's series that the operator reads."""

HANDOFFS = "kvpush_router_handoffs"
PROBES = "kvpush_router_probes"
TRANSFER_SECONDS = "kvpush_router_transfer_seconds"
TRANSFER_TOKENS = "kvpush_router_transfer_tokens"

OK = "ok"  # the outcome of a handoff that worked
