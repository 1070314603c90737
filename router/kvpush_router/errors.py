"""Why a request was not served, and how a client is told."""

from enum import StrEnum

import msgspec


class Reason(StrEnum):
    """Why a request ran on one engine, or why a handoff failed. These are values of metric labels and headers."""

    UNSPLITTABLE = "unsplittable"
    SHORT_PROMPT = "short_prompt"
    CACHED_PREFIX = "cached_prefix"
    NO_PAIR = "no_pair"
    PREFILL_UNREACHABLE = "prefill_unreachable"
    PREFILL_ERROR = "prefill_error"
    PREFILL_TIMEOUT = "prefill_timeout"
    DECODE_UNREACHABLE = "decode_unreachable"
    DECODE_ERROR = "decode_error"
    TRANSFER_TIMEOUT = "transfer_timeout"

    @property
    def is_fallback(self) -> bool:
        return self not in (Reason.UNSPLITTABLE, Reason.SHORT_PROMPT, Reason.CACHED_PREFIX)

    @property
    def header(self) -> str:
        return f"{'fallback' if self.is_fallback else 'local'}; reason={self}"


class Refusal(Exception):
    """An error of the router's own, for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class EngineUnreachable(Exception):
    """The connection broke, or the engine fell silent or was replaced."""


class HandoffFailed(Exception):
    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_json(status: int, message: str) -> bytes:
    """One shape that both the OpenAI and the Anthropic clients read."""
    error = {"message": message, "type": _ERROR_TYPES.get(status, "api_error"), "param": None, "code": status}
    return msgspec.json.encode({"type": "error", "error": error})
