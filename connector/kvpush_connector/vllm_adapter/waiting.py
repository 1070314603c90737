"""Puts requests ahead of the others that wait in vLLM's scheduler, under either of its policies.

The queue is reordered at most once for each step, just before vLLM reads it. Doing so for each arrival would cost the
square of a request's sequences, of which there can be thousands. The first such request puts that wrapper in place,
because the scheduler does not exist when the connector is made. vLLM still takes first the requests whose KV has come.
"""

from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.request import Request

FIRST_PRIORITY = -1  # routers give the others none, which is 0


class WaitingLine:
    def __init__(self, engine: protocols.EngineCore) -> None:
        self._engine, self._is_hooked = engine, False
        self._ahead: set[str] = set()  # the ids of those that go first, and may still wait
        self._has_arrivals = False

    def put_first(self, request: Request) -> None:
        """Call it as the request arrives. It keeps its place among the others that go first."""
        if not self._is_hooked:
            self._hook(self._engine.scheduler)
        request.raw.priority, self._has_arrivals = FIRST_PRIORITY, True
        self._ahead.add(request.id)

    def _hook(self, scheduler: protocols.Scheduler) -> None:
        schedule, self._is_hooked = scheduler.schedule, True

        def reorder_and_schedule(*args: object, **kwargs: object) -> protocols.SchedulerOutput:
            if self._has_arrivals:
                self._reorder(scheduler.waiting)
            return schedule(*args, **kwargs)

        scheduler.schedule = reorder_and_schedule

    def _reorder(self, waiting: protocols.RequestQueue) -> None:
        ahead = [each for each in waiting if each.request_id in self._ahead]
        self._ahead, self._has_arrivals = {each.request_id for each in ahead}, False
        waiting.remove_requests(ahead)
        for each in reversed(ahead):
            waiting.prepend_request(each)
