"""Checks a request's API key."""

import hmac

from aiohttp import web

from kvpush_router.api.errors import error_response


def is_authorized(request: web.Request, api_key: str | None) -> bool:
    """Accepts the key in OpenAI's header or in Anthropic's. With no key set, every request is authorized."""
    if api_key is None:
        return True
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    return any(hmac.compare_digest(key.strip().encode(errors="replace"), api_key.encode()) for key in offered)


def unauthorized() -> web.Response:
    return error_response(401, "A valid API key is needed, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`.")
