"""One kind of handoff for each connector."""

from kvpush_connector.contract import Connector
from kvpush_router.request.handoff import Handoff
from kvpush_router.request.strategies.kv_push import KVPushHandoff
from kvpush_router.request.strategies.stock import NixlPullHandoff, NixlPushHandoff

STRATEGIES: dict[Connector, type[Handoff]] = {
    Connector.KV_PUSH: KVPushHandoff,
    Connector.NIXL_PUSH: NixlPushHandoff,
    Connector.NIXL_PULL: NixlPullHandoff,
}
