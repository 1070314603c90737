"""Receives a request's body, within the limits on its size, on the router's memory, and on the client's time."""

from aiohttp import web

from kvpush_router.budget import NO_MEMORY, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.errors import BadRequest, Overloaded
from kvpush_router.execution.request import Pieces
from kvpush_router.settings import MAX_BODY_BYTES, Settings

LARGE_BYTES = 2**20  # a body over this reserves its whole size, and may wait for it
PIECE_BYTES = 2**18
SLOWEST_BYTES_PER_SECOND = 2**14  # on average, or a trickle could keep a reservation for ever
TOO_LARGE = f"The request's body is larger than {MAX_BODY_BYTES // 2**20} MiB."


class UploadStalled(BadRequest):
    def __init__(self) -> None:
        super().__init__("The request's body stopped arriving, or came too slowly.", 408)


async def receive_body(http: web.Request, lease: Lease, clock: ResponsiveClock, settings: Settings) -> Pieces:
    """Returns the body, decompressed, and leaves its size on the lease. Raises BadRequest or Overloaded."""
    if (http.content_length or 0) > MAX_BODY_BYTES:
        raise BadRequest(TOO_LARGE, 413)
    known_size = None if "Content-Encoding" in http.headers else http.content_length
    pieces, piece, size = Pieces(), bytearray(), 0
    patience = settings.client_stall_seconds  # it runs down while the router waits, and each byte earns some back
    while not http.content.at_eof():
        began = clock.now()
        chunk = await _next_chunk(http, clock, patience)
        earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
        patience = min(settings.client_stall_seconds, patience - (clock.now() - began) + earned)
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise BadRequest(TOO_LARGE, 413)
        if size > lease.size:
            if size > LARGE_BYTES:
                await lease.reserve(known_size or MAX_BODY_BYTES, settings.queue_seconds)
            elif not lease.try_grow(len(chunk)):
                raise Overloaded(NO_MEMORY)
        piece += chunk
        if len(piece) >= PIECE_BYTES:
            pieces.append(bytes(piece))
            piece.clear()
    lease.resize(size)
    return [*pieces, bytes(piece)]


async def _next_chunk(http: web.Request, clock: ResponsiveClock, most_seconds: float) -> bytes:
    try:
        if http.content.is_eof():
            return await http.content.readany()  # it has all come, so no timer is needed
        async with clock.timeout(most_seconds):
            return await http.content.readany()
    except TimeoutError:
        raise UploadStalled from None
    except web.RequestPayloadError as error:
        raise BadRequest("The request's body is cut short or wrongly encoded.") from error
