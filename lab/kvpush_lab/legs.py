"""Sends a handoff straight to two engines, with no router to choose the pair or to hide a failure."""

import http.client
import json
import time
import uuid
from contextlib import closing

import msgspec

from kvpush_connector.contract import IDENTITY_ROUTE, Identity
from kvpush_connector.transfer_params import TransferParams
from kvpush_lab import client

Body = dict[str, object]


def leg_bodies(prefill_url: str, prompt: list[int]) -> tuple[Body, Body]:
    """Returns the bodies that a router would send to prefill and to decode."""
    handoff, source = uuid.uuid4().hex, msgspec.convert(client.request_json(prefill_url + IDENTITY_ROUTE), Identity)
    prefill, decode = TransferParams.for_prefill(handoff), TransferParams.pushed_from(source).for_decode(handoff)
    body: Body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
    return body | {"kv_transfer_params": prefill.as_dict()}, body | {"kv_transfer_params": decode.as_dict()}


def open_request(url: str, body: Body, timeout: float = 60) -> http.client.HTTPConnection:
    """Sends a request without waiting for it. Close the connection to leave, or call `getresponse`."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=timeout)
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json", **client.credentials(url)}
    )
    return connection


def time_handoff(prefill_url: str, decode_url: str, prompt: list[int], timeout: float = 20) -> float | None:
    """Returns the seconds from prefill's answer to decode's, which cover the last write, or None if it failed."""
    prefill_leg, decode_leg = leg_bodies(prefill_url, prompt)
    with (
        closing(open_request(decode_url, decode_leg, timeout)) as decode,
        closing(open_request(prefill_url, prefill_leg, timeout)) as prefill,
    ):
        try:
            prefill.getresponse()
            prefilled_at = time.monotonic()
            return time.monotonic() - prefilled_at if decode.getresponse().status == 200 else None
        except TimeoutError:
            return None


def moved_from(lender_url: str) -> Body:
    """Returns the transfer parameters that make an engine move a prompt's cached prefix from that one first."""
    lender = msgspec.convert(client.request_json(lender_url + IDENTITY_ROUTE), Identity)
    return TransferParams(prefix_from=TransferParams.pushed_from(lender).prefill()).as_dict()
