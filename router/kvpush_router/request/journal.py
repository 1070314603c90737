"""What the router keeps of one stream, so that another engine can resume it."""

from msgspec import Raw

from kvpush_connector.journal import Watch
from kvpush_router.budget import Lease
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.request.marked_stream import MarkedStream

GROWTH_BYTES = 4096  # the lease grows by this much at a time, so that most steps cost no bookkeeping


class Journal:
    def __init__(self, request: ApiRequest, lease: Lease, is_wanted: bool) -> None:
        """`lease` holds the request's body. The steps are added to it, since neither is of use without the other."""
        self._request, self._lease = request, lease
        self._is_wanted = is_wanted and request.facts.can_resume
        self._steps = bytearray()  # of earlier attempts
        self._stream: MarkedStream | None = None  # the one that is running
        self._paid_for = 0
        self.was_dropped = False  # for want of memory

    @property
    def is_resuming(self) -> bool:
        return bool(self._steps)

    def can_resume(self) -> bool:
        return self._stream is not None and self._stream.is_journalled

    def watch(self, endpoint: Endpoint) -> Watch:
        """What to ask of the endpoint that answers."""
        would_store = self._request.facts.may_be_stored and endpoint.identity and endpoint.identity.stores_responses
        return Watch.JOURNAL if self._is_wanted and not would_store else Watch.FAULTS

    def steps_to_resume(self) -> Raw | None:
        return Raw(b"[" + self._steps[:-1] + b"]") if self._steps else None

    def follow(self, stream: MarkedStream) -> None:
        """Takes the stream that the client now gets. From here on, the body is needed only for a resume."""
        if stream is self._stream:
            return
        if stream.is_journalled and not self.was_dropped:
            self._stream = stream
            self._lease.make_optional(self._drop)
        else:
            self._request.forget_body()
            self._lease.release()
        stream.on_growth = self._pay_for
        self._pay_for(stream)

    def _pay_for(self, stream: MarkedStream) -> None:
        """Charges a stream's steps to the budget, and a little ahead. Without a journal, they are thrown away."""
        if self._stream and (unpaid := len(self._steps) + len(stream.steps) - self._paid_for) > 0:
            self._paid_for += unpaid + GROWTH_BYTES
            if not self._lease.try_grow(unpaid + GROWTH_BYTES):
                self._drop()
                self._lease.release()
        if self._stream is None:
            stream.steps.clear()
        stream.paid_bytes = self._paid_for - len(self._steps) if self._stream else 0

    def begin_resume(self) -> None:
        assert self._stream
        self._steps += self._stream.steps
        self._stream = None
        self._lease.make_required()

    def cancel_resume(self, stream: MarkedStream) -> None:
        """Takes the stream that was running, which now goes on after all."""
        del self._steps[len(self._steps) - len(stream.steps) :]

    def _drop(self) -> None:
        if self._stream:
            self._stream.steps.clear()
            self._stream.paid_bytes = 0
        self._stream, self._steps, self.was_dropped = None, bytearray(), True
        self._request.forget_body()
