"""The labels on everything that kvpush makes. A resource's own labels are never copied to its children."""

INSTANCE = "kvpush.io/instance"
ROLE = "kvpush.io/role"  # prefill, decode or router
PAIRING_KEY = "kvpush.io/pairing-key"
REVISION = "kvpush.io/revision"

ROUTER_ROLE = "router"
HTTP_PORT_NAME = "http"
