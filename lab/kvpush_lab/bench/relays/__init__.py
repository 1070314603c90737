"""The least that any router must do: send two requests, and relay one's stream. Each is the floor for its HTTP library.

Each module runs as `python -m MODULE PORT PREFILL_URL DECODE_URL`.
"""

import gc

ROUTE = "/v1/completions"
JSON = {"Content-Type": "application/json"}


def prefill_body(body: bytes) -> bytes:
    """Drops `max_tokens` and `stream`, which the benchmark puts last."""
    return body.rpartition(b',"max_tokens"')[0] + b"}"


def collect_garbage_as_the_router_does() -> None:
    gc.freeze()
    gc.set_threshold(20_000)
