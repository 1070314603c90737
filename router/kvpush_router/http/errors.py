"""The errors that the router itself gives to clients."""

import msgspec
from aiohttp import web

RETRY_AFTER = {"Retry-After": "1"}
# The OpenAI and Anthropic clients retry a 502 unless they are told not to.
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 502: {"X-Should-Retry": "false"}, 429: RETRY_AFTER, 503: RETRY_AFTER}
TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "request_too_large",
    415: "invalid_request_error",
    429: "rate_limit_error",
}


def error_json(status: int, message: str) -> bytes:
    """Returns an error in one shape that both the OpenAI and the Anthropic clients read."""
    error = {"message": message, "type": TYPES.get(status, "api_error"), "param": None, "code": status}
    return msgspec.json.encode({"type": "error", "error": error})


def error_response(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    headers = HEADERS.get(status, {}) | (headers or {})
    if headers.get("X-Should-Retry") == "false":  # clients that do not know that header go by this one
        headers.pop("Retry-After", None)
    return web.Response(
        status=status, body=error_json(status, message), content_type="application/json", headers=headers
    )
