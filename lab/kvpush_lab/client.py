"""Plain HTTP calls to the lab's own engines and routers."""

import json
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from kvpush_connector.internal_key import InternalKey

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # never through the machine's proxy
internal_keys: dict[str, InternalKey] = {}  # by the address of a pod. `deploy.pod_urls` adds those that it lists


def credentials(url: str) -> dict[str, str]:
    """Returns the header with which the operator would call that pod."""
    host = urlsplit(url).hostname or ""
    return internal_keys[host].headers_for(host) if host in internal_keys else {}


def request(url: str, body: object = None, timeout: float = 120, headers: dict[str, str] | None = None) -> HTTPResponse:
    data = None if body is None else json.dumps(body).encode()
    response: HTTPResponse = _opener.open(
        urllib.request.Request(url, data, {"Content-Type": "application/json", **credentials(url), **(headers or {})}),
        timeout=timeout,
    )
    return response


def request_json(url: str, body: object = None, timeout: float = 120) -> Any:
    with request(url, body, timeout) as response:
        return json.load(response)


def try_json(url: str) -> Any:
    """Returns a URL's JSON, or None if nothing answers yet."""
    try:
        return request_json(url, timeout=5)
    except (OSError, HTTPException):
        return None


def events(response: HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


class Scrape:
    """One reading of a /metrics page."""

    def __init__(self, base_url: str) -> None:
        with request(f"{base_url}/metrics", timeout=10) as response:
            families = text_string_to_metric_families(response.read().decode())
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, name: str, **labels: str) -> float:
        return sum(s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items())

    def values_of(self, name: str, label: str) -> set[str]:
        return {sample.labels[label] for sample in self.samples if sample.name == name}
