"""One HTTP request to one engine, up to the point where its answer is known to be good or bad."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import aiohttp
import msgspec
from yarl import URL

from kvpush_connector.contract import PROGRESS_ROUTE, RELEASE_ROUTE, Progress
from kvpush_router.body import Body
from kvpush_router.engines import Engine
from kvpush_router.fleet import Fleet

CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=3)
EVENT_END = b"\n\n"
ERROR_EVENTS = (b'data: {"error"', b"event: error", b"event: response.failed")


@dataclass
class Call:
    """A client's request, as each try at serving it needs it."""

    body: Body
    target: str  # path and query
    headers: Mapping[str, str]
    client_id: str  # for logs only: engines get a fresh id on each try
    stored_response: str | None = None  # the id of a response that it refers to
    is_probe: bool = False

    def __post_init__(self) -> None:
        self.tokens = self.body.estimate_tokens()


@dataclass
class Reply:
    status: int
    content_type: str
    head: bytes  # a whole body, or a stream's first events
    rest: aiohttp.ClientResponse | None = None  # the open stream
    failed: bool = False  # by the engine's fault, even if a stream's status said 200

    def close(self) -> None:
        if self.rest:
            self.rest.close()  # a stream that was read to its end has given its connection back already


class Legs:
    def __init__(self, session: aiohttp.ClientSession, fleet: Fleet) -> None:
        self.session, self.fleet = session, fleet

    async def send(self, engine: Engine, call: Call, request_id: str, body: bytes) -> Reply:
        """Cancelling this closes the connection, which makes vLLM abort the request."""
        endpoint = call.body.endpoint
        headers = {**call.headers, "X-Request-Id": request_id, "Content-Type": "application/json"}
        async with self.fleet.talking_to(engine):
            response = await self.session.request(
                endpoint.method,
                _url(engine.url, call.target),
                data=body if endpoint.method == "POST" else None,
                headers=headers,
                allow_redirects=False,
            )
            try:
                content_type = response.headers.get("Content-Type", "application/json")
                if not content_type.startswith("text/event-stream"):
                    return Reply(response.status, content_type, await response.read(), failed=response.status >= 500)
                head, first = await _first_real_event(response, endpoint.preamble_events)
                return Reply(response.status, content_type, head, response, _is_engine_failure(first))
            except BaseException:
                response.close()
                raise

    async def progress(self, engine: Engine, handoff: str) -> Progress:
        try:
            async with self.session.get(engine.url + PROGRESS_ROUTE + handoff, timeout=CONTROL_TIMEOUT) as response:
                return msgspec.json.decode(await response.read(), type=Progress)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return Progress.UNKNOWN

    async def release(self, engine: Engine, handoff: str) -> None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self.session.post(engine.url + RELEASE_ROUTE + handoff, timeout=CONTROL_TIMEOUT) as response:
                await response.read()


@lru_cache(maxsize=4096)
def _url(engine: str, target: str) -> URL:
    return URL(engine + target, encoded=True)


async def _first_real_event(response: aiohttp.ClientResponse, preamble: tuple[bytes, ...]) -> tuple[bytes, bytes]:
    """vLLM sends a stream's headers before it has its KV, so they prove nothing. Returns all that was read, too."""
    head = b""
    while chunk := await response.content.readany():
        head += chunk
        for event in head.split(EVENT_END)[:-1]:
            if not event.startswith((*preamble, b":")):
                return head, event
    raise aiohttp.ClientPayloadError("the stream ended before its first event")


def _is_engine_failure(event: bytes) -> bool:
    if not event.startswith(ERROR_EVENTS):
        return False
    try:
        data = msgspec.json.decode(event.partition(b"data:")[2])
        return not 400 <= int(data.get("error", data)["code"]) < 500
    except (ValueError, KeyError, TypeError, AttributeError):
        return True
