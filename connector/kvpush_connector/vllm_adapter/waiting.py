"""Puts requests ahead of the others that wait in vLLM's scheduler, under either of its policies, and keeps them slots.

The queue is reordered at most once for each step, just before vLLM reads it. Doing so for each arrival would cost the
square of a request's sequences, of which there can be thousands. The first such request puts that wrapper in place,
because the scheduler does not exist when the connector is made. vLLM still takes first the requests whose KV has come.
"""

from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.request import Request

FIRST_PRIORITY = -1  # routers give the others none, which is 0
KEPT_SHARE = 1 / 16  # of the slots


class WaitingLine:
    def __init__(self, engine: protocols.EngineCore) -> None:
        self._engine, self._is_hooked = engine, False
        self._ahead: set[str] = set()  # the ids of those that go first, and may still wait
        self._slots = self._kept_slots = 0

    def put_first(self, request: Request) -> None:
        """Call it as the request arrives. It keeps its place among the others that go first."""
        self._hook()
        request.raw.priority = FIRST_PRIORITY
        self._ahead.add(request.id)

    def keep_slots(self) -> None:
        """From now on, only requests that go first take the last few. One tenant could otherwise hold them all."""
        self._hook()
        self._kept_slots = int(KEPT_SHARE * self._slots)

    def _hook(self) -> None:
        if self._is_hooked:
            return
        scheduler = self._engine.scheduler
        schedule, self._slots, self._is_hooked = scheduler.schedule, scheduler.max_num_active_reqs, True

        def reorder_and_schedule(*args: object, **kwargs: object) -> protocols.SchedulerOutput:
            if self._ahead:
                self._reorder(scheduler.waiting)
            for_first = min(self._slots, len(scheduler.running) + len(self._ahead))
            scheduler.max_num_active_reqs = max(self._slots - self._kept_slots, for_first)
            return schedule(*args, **kwargs)

        scheduler.schedule = reorder_and_schedule

    def _reorder(self, waiting: protocols.RequestQueue) -> None:
        """It runs until they have all left, since vLLM puts each request that it preempts in front."""
        ahead = [each for each in waiting if each.request_id in self._ahead]
        self._ahead = {each.request_id for each in ahead}
        waiting.remove_requests(ahead)
        for each in reversed(ahead):
            waiting.prepend_request(each)
