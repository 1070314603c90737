"""An endpoint's response, read just far enough to know whether it is good, and whose fault it is if not."""

from dataclasses import dataclass

from kvpush_connector.journal import EARLY_END_HEADER, FAULT_HEADER, Fault
from kvpush_connector.receipt import RECEIPT_HEADER, Receipt, read_receipt
from kvpush_router.budget import Lease
from kvpush_router.codecs import sse
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.sse import EVENT_END, Event
from kvpush_router.request.http_exchange import ConnectionFailed, Exchange
from kvpush_router.request.marked_stream import MarkedStream, read_fault

FAULT_NAME, EARLY_END_NAME = FAULT_HEADER.lower().encode(), EARLY_END_HEADER.lower().encode()
RECEIPT_NAME = RECEIPT_HEADER.lower().encode()
MOST_HELD_BYTES = 8 * 2**20  # of a whole answer. The rest of a longer one is passed on as it comes
ALWAYS_HELD_BYTES = 2**16  # even when the budget is spent


@dataclass
class Response:
    status: int
    content_type: str
    lease: Lease  # for the head
    head: bytes = b""  # a whole answer, or the start of one, or a stream's first events
    rest: Exchange | None = None  # still open
    events: MarkedStream | None = None  # set for a stream
    fault: Fault | None = None  # as the engine has named it
    is_unexplained_error: bool = False  # in a stream this can be so although the status is 200
    is_one_token: bool = False  # of a whole answer
    receipt_header: bytes | None = None  # likewise

    @property
    def receipt(self) -> Receipt | None:
        return read_receipt(self.events.receipt if self.events else self.receipt_header)

    @property
    def is_good(self) -> bool:
        return self.status < 400 and self.fault is None and not self.is_unexplained_error

    @property
    def has_ended_at_first_token(self) -> bool:
        return self.events.is_complete and not self.events.step_tokens if self.events else self.is_one_token

    def take_head(self) -> bytes:
        head, self.head = self.head, b""
        return head

    def close(self) -> None:
        self.lease.release()
        if self.events:
            self.events.on_growth = None  # which would keep both alive until the garbage collector next runs
        if self.rest:
            self.rest.close()  # one that was read to its end has given its connection back already


async def read_head(http: Exchange, request: ApiRequest, lease: Lease, must_be_whole: bool) -> Response:
    response = Response(http.status, http.header(b"content-type") or "application/json", lease, rest=http)
    try:
        if response.content_type.startswith(sse.CONTENT_TYPE):
            await _read_past_preamble(http, request, response)
        else:
            await _read_whole(http, request, response, must_be_whole)
    except BaseException:
        response.close()
        raise
    return response


async def _read_whole(http: Exchange, request: ApiRequest, response: Response, must_be_whole: bool) -> None:
    """Holds the answer back until it has all come, so that the request can be retried if it does not."""
    chunks, lease = [], response.lease
    while chunk := await http.read():
        chunks.append(chunk)
        size = lease.size + len(chunk)
        if size > MOST_HELD_BYTES or not lease.try_grow(len(chunk), may_take_last=False):
            lease.resize(size)
            if size > ALWAYS_HELD_BYTES and not must_be_whole and not http.is_read:
                break
    else:
        response.rest = None
    response.head, response.is_one_token = b"".join(chunks), EARLY_END_NAME in http.headers
    response.receipt_header = http.headers.get(RECEIPT_NAME)
    if named := http.header(FAULT_NAME):
        response.fault = read_fault(named)
    elif response.status >= 500:
        response.is_unexplained_error = True
    elif request.codec.is_aborted(response.head):
        response.fault = Fault.DECLINED


async def _read_past_preamble(http: Exchange, request: ApiRequest, response: Response) -> None:
    """Reads a stream up to the first event that shows work.

    vLLM sends a stream's headers before it has the prompt's KV, and its opening event before it looks for an error. So
    neither shows that the handoff worked.
    """
    stream = response.events = MarkedStream()
    while chunk := await http.read():
        events = stream.feed(chunk)
        response.head += events
        response.lease.resize(len(response.head))
        response.fault = stream.fault
        if stream.fault or stream.commits:
            return
        for event in map(Event.parse, events.split(EVENT_END)[:-1]):
            if any(event) and not request.codec.is_preamble(event):
                response.is_unexplained_error = request.codec.is_engine_error(event)
                response.fault = Fault.DECLINED if request.codec.is_aborted(event.data) else None
                return
    raise ConnectionFailed("the stream ended before its first event")
