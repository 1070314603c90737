"""What the router reads from a client's headers, and which of them engines get."""

import re
import secrets

from aiohttp import web

PRIORITY_HEADER = "X-Vllm-Priority"
PASSED_HEADERS = (
    *("traceparent", "tracestate", "X-Session-ID", "anthropic-version", "anthropic-beta"),
    "X-Amzn-SageMaker-Adapter-Identifier",
)
SESSION_HEADERS = ("X-Session-ID", "X-Session-Affinity", "X-Claude-Code-Session-Id", "Session-Id", "Session_id")
PLAIN_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


def client_id_of(http: web.Request) -> str:
    """Returns the client's X-Request-Id if it is safe to log and to send back, and otherwise a new id."""
    given = http.headers.get("X-Request-Id", "")
    return given if PLAIN_ID.fullmatch(given) else secrets.token_hex(16)


def priority_in(http: web.Request) -> int | None:
    """As in vLLM, a header that is no number is ignored."""
    try:
        return int(http.headers[PRIORITY_HEADER]) if PRIORITY_HEADER in http.headers else None
    except ValueError:
        return None


def session_in(http: web.Request) -> bytes:
    names = (http.headers.get(header, "").strip() for header in SESSION_HEADERS)
    return next(filter(None, names), "").encode(errors="surrogateescape")


def is_plain(value: str) -> bool:
    """Whether it is safe to pass on in a header."""
    return value.isascii() and value.isprintable()


def headers_for_engines(http: web.Request, has_keys: bool, has_tenants: bool) -> dict[str, str]:
    """With no key of its own, the router leaves the check to engines that may have one."""
    passed = (*PASSED_HEADERS, *["Authorization"] * (not has_keys), *[PRIORITY_HEADER] * (not has_tenants))
    return {name: value for name in passed if (value := http.headers.get(name)) and is_plain(value)}
