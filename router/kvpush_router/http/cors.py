"""Lets a browser's script on another origin call the router, by the rules that vLLM's flags would set."""

from aiohttp import web

from kvpush_connector.contract import HttpOptions
from kvpush_router.http.errors import error_response
from kvpush_router.http.headers import is_plain

ANY = "*"
ALWAYS_ALLOWED_HEADERS = {"accept", "accept-language", "content-language", "content-type"}
EXPOSED_HEADERS = (
    "X-Request-Id, X-KVPush-Served, X-KVPush-Engine, X-KVPush-Endpoint, X-KVPush-Prefill, Server-Timing, Retry-After, "
    + "X-Should-Retry, "
    + ", ".join(f"x-ratelimit-{what}-{of}" for of in ("tokens", "requests") for what in ("limit", "remaining", "reset"))
)
PREFLIGHT_SECONDS = 600  # for which a browser may keep the answer


def is_preflight(http: web.Request) -> bool:
    return http.method == "OPTIONS" and "Origin" in http.headers and "Access-Control-Request-Method" in http.headers


def answer_preflight(http: web.Request, options: HttpOptions) -> web.Response:
    """It needs no key, since a browser sends none with it."""
    method = http.headers["Access-Control-Request-Method"]
    wanted = http.headers.get("Access-Control-Request-Headers", "")
    names = {name.strip().lower() for name in wanted.split(",")} - ALWAYS_ALLOWED_HEADERS - {""}
    for what, is_allowed in (
        ("origin", _allows_origin(http.headers["Origin"], options)),
        ("method", is_plain(method) and {ANY, method} & set(options.allowed_methods)),
        ("headers", is_plain(wanted) and _allows_headers(names, options)),
    ):
        if not is_allowed:
            return error_response(400, f"CORS does not allow this request's {what}.")
    headers = {"Access-Control-Allow-Methods": method, "Access-Control-Max-Age": str(PREFLIGHT_SECONDS)}
    return web.Response(text="OK", headers=headers | ({"Access-Control-Allow-Headers": wanted} if wanted else {}))


def cors_headers(origin: str | None, options: HttpOptions) -> dict[str, str]:
    """Returns what every response gets, errors included."""
    if not options.allowed_origins:
        return {}
    if origin is None or not _allows_origin(origin, options):
        return {"Vary": "Origin"}
    # A browser refuses "*" together with credentials.
    is_for_all = ANY in options.allowed_origins and not options.allow_credentials
    return {
        "Access-Control-Allow-Origin": ANY if is_for_all else origin,
        "Access-Control-Expose-Headers": EXPOSED_HEADERS,
        "Vary": "Origin",
        **({"Access-Control-Allow-Credentials": "true"} if options.allow_credentials else {}),
    }


def _allows_origin(origin: str, options: HttpOptions) -> bool:
    return is_plain(origin) and (ANY in options.allowed_origins or origin in options.allowed_origins)


def _allows_headers(names: set[str], options: HttpOptions) -> bool:
    return ANY in options.allowed_headers or names <= set(map(str.lower, options.allowed_headers))
