"""Tells the callers who may see the router's insides: the engines' addresses, and each tenant's use."""

from aiohttp import web

from kvpush_common.router_contract import METRICS_TOKEN_PARAMETER
from kvpush_connector.internal_key import TOKEN_HEADER, InternalKey, is_loopback, is_same

PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def is_insider(http: web.Request, key: InternalKey | None) -> bool:
    """That is the operator, or whoever is in the router's own pod or has a port-forward to it.

    A proxy beside the router also connects by loopback, but for its clients.
    """
    own_host = (http.get_extra_info("sockname") or [""])[0]
    if is_loopback(own_host) and not any(name in http.headers for name in PROXY_HEADERS):
        return True
    return key is not None and key.opens(own_host, http.headers.get(TOKEN_HEADER, ""))


def has_metrics_token(http: web.Request, key: InternalKey | None) -> bool:
    return key is not None and is_same(http.query.get(METRICS_TOKEN_PARAMETER, ""), key.metrics_token)
