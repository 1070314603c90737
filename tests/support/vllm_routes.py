from kvpush_router.codecs.routes import ROUTES
from kvpush_router.codecs.withheld import WITHHELD

THE_ROUTERS_OWN = {"/health", "/ready", "/ping", "/metrics"}


def unclassified(paths):
    """Those of vLLM's routes that the router neither serves, nor withholds with a reason."""
    return sorted(set(paths) - {route.label for route in ROUTES} - WITHHELD.keys() - THE_ROUTERS_OWN)
