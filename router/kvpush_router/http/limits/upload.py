"""Receives a request's body, within the limits on its size, on the router's memory, and on the client's time."""

from collections.abc import Iterator

from aiohttp import web

from kvpush_router.budget import NO_MEMORY, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.codecs.parsing import Pieces
from kvpush_router.errors import BadRequest, Overloaded
from kvpush_router.http.limits.decompression import WRONGLY_ENCODED, Decompressor
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.settings import MAX_BODY_BYTES, Settings

LARGE_BYTES = 2**20  # a body over this reserves its whole size, and may wait for it
SMALLEST_PIECE_BYTES, PIECE_BYTES = 2**14, 2**18
# An upload must keep up with both of these, or a trickle could keep its room from others for hours.
SLOWEST_BYTES_PER_SECOND, LONGEST_UPLOAD_SECONDS = 2**14, 120
TOO_LARGE = f"The request's body is larger than {MAX_BODY_BYTES // 2**20} MiB."


class UploadStalled(BadRequest):
    def __init__(self) -> None:
        super().__init__("The request's body stopped arriving, or came too slowly.", 408)


async def receive_body(
    http: web.Request, lease: Lease, clock: ResponsiveClock, loop_budget: LoopBudget, settings: Settings
) -> Pieces:
    """Returns the body, decompressed, and leaves its size on the lease. Raises BadRequest or Overloaded."""
    if (http.content_length or 0) > MAX_BODY_BYTES:
        raise BadRequest(TOO_LARGE, 413)
    decompressor = Decompressor.of(http.headers.get("Content-Encoding", ""))
    body = _GrowingBody(lease, None if decompressor else http.content_length, settings.queue_seconds)
    patience = settings.client_stall_seconds  # it runs down while the router waits, and each byte earns some back
    try:
        await body.reserve_if_large()
        while not http.content.at_eof():
            began = clock.now()
            chunk = await _next_chunk(http, clock, patience)
            earned = len(chunk) / max(SLOWEST_BYTES_PER_SECOND, lease.size / LONGEST_UPLOAD_SECONDS)
            patience = min(settings.client_stall_seconds, patience - (clock.now() - began) + earned)
            if http.content.total_bytes > MAX_BODY_BYTES:
                raise BadRequest(TOO_LARGE, 413)
            await (
                body.add_opened(decompressor.open(chunk, PIECE_BYTES), loop_budget) if decompressor else body.add(chunk)
            )
        if decompressor:
            decompressor.finish()
        return body.finish()
    finally:
        body.clear()


class _GrowingBody:
    def __init__(self, lease: Lease, known_size: int | None, most_seconds: float) -> None:
        self._lease, self._known_size, self._most_seconds = lease, known_size, most_seconds
        self._pieces, self._last, self._size = Pieces(), bytearray(), 0

    async def reserve_if_large(self) -> None:
        if self._known_size and self._known_size > LARGE_BYTES:
            await self._lease.reserve(self._known_size, self._most_seconds)

    async def add(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_BODY_BYTES:
            raise BadRequest(TOO_LARGE, 413)
        if self._size > self._lease.size:
            if self._size > LARGE_BYTES:  # and its size was not known
                await self._lease.reserve(MAX_BODY_BYTES, self._most_seconds)
            elif not self._lease.try_grow(len(data)):
                raise Overloaded(NO_MEMORY)
        if len(data) >= SMALLEST_PIECE_BYTES and not self._last:
            self._pieces.append(data)
            return
        self._last += data  # a trickle of bytes would otherwise cost an object each
        if len(self._last) >= SMALLEST_PIECE_BYTES:
            self._pieces.append(bytes(self._last))
            self._last.clear()

    async def add_opened(self, pieces: Iterator[bytes], loop_budget: LoopBudget) -> None:
        """Takes a turn for each piece, because a little compressed input can hold a lot of work."""
        while (data := await loop_budget.run(lambda: next(pieces, None))) is not None:
            await self.add(data)

    def finish(self) -> Pieces:
        self._lease.resize(self._size)
        return [*self._pieces, bytes(self._last)]

    def clear(self) -> None:
        """Frees the pieces now, since a traceback may keep this object long after the lease has ended."""
        self._pieces.clear()


async def _next_chunk(http: web.Request, clock: ResponsiveClock, most_seconds: float) -> bytes:
    try:
        if http.content.is_eof():
            return await http.content.readany()  # it has all come, so no timer is needed
        async with clock.timeout(most_seconds):
            return await http.content.readany()
    except TimeoutError:
        raise UploadStalled from None
    except web.RequestPayloadError as error:
        raise BadRequest(WRONGLY_ENCODED) from error
