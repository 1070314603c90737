"""Redirects a path with a trailing slash, as vLLM does."""

from aiohttp import web

from kvpush_router.codecs.routes import ROUTES


def redirect_without_slash(http: web.Request) -> web.Response | None:
    """Returns none unless the path is a route's, with slashes after it."""
    path = http.rel_url.raw_path
    if not path.endswith("/") or not any(route.matches(path.rstrip("/")) for route in ROUTES):
        return None
    location = http.rel_url.with_path(http.path.rstrip("/")).with_query(http.query)  # quoted anew
    to_root = "/".join([".."] * (path.count("/") - 1))  # so that a prefix which a gateway strips is kept
    return web.Response(status=307, headers={"Location": f"{to_root}{location}"})
