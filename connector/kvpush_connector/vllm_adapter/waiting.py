"""Puts requests ahead of the others that wait in vLLM's scheduler, under either of its policies, and keeps them slots.

The queue is reordered at most once for each step, just before vLLM reads it. Doing so for each arrival would cost the
square of a request's sequences, of which there can be thousands. The first such request puts that wrapper in place,
because the scheduler does not exist when the connector is made. vLLM still takes first the requests whose KV has come.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.request import Request

FIRST_PRIORITY = -1  # routers give the others none, which is 0
KEPT_SHARE = 1 / 16  # of the slots


class WaitingLine:
    def __init__(self, engine: protocols.EngineCore) -> None:
        self._engine, self._is_hooked = engine, False
        self._ahead: set[str] = set()  # the ids of those that go first, and have not run yet
        self._has_new = False
        self._slots = self._kept_slots = 0

    def put_first(self, request: Request) -> None:
        """Call it as the request arrives. It keeps its place among the others that go first."""
        self._hook()
        request.raw.priority, self._has_new = FIRST_PRIORITY, True
        self._ahead.add(request.id)

    def keep_slots(self) -> None:
        """From now on, only requests that go first take the last few. One tenant could otherwise hold them all."""
        self._hook()
        self._kept_slots = int(KEPT_SHARE * self._slots)

    def forget(self, request_id: str) -> None:
        self._ahead.discard(request_id)

    def _hook(self) -> None:
        if self._is_hooked:
            return
        scheduler = self._engine.scheduler
        schedule, self._slots, self._is_hooked = scheduler.schedule, scheduler.max_num_active_reqs, True

        def reorder_and_schedule(*args: object, **kwargs: object) -> protocols.SchedulerOutput:
            scheduler.max_num_active_reqs = self._slots - self._kept_slots
            if not self._ahead:
                return schedule(*args, **kwargs)
            with self._making_way(scheduler):
                output = schedule(*args, **kwargs)
            self._ahead.difference_update(output.num_scheduled_tokens)
            return output

        scheduler.schedule = reorder_and_schedule

    @contextmanager
    def _making_way(self, scheduler: protocols.Scheduler) -> Iterator[None]:
        """If only kept slots are free, the others are hidden for the step. vLLM would give them any that stay free."""
        waiting, hidden = scheduler.waiting, []
        if scheduler.max_num_active_reqs <= len(scheduler.running) < self._slots:
            waiting.remove_requests(hidden := [each for each in waiting if each.request_id not in self._ahead])
            scheduler.max_num_active_reqs = self._slots
        elif waiting and (self._has_new or waiting.peek_request().request_id not in self._ahead):
            waiting.remove_requests(ahead := [each for each in waiting if each.request_id in self._ahead])
            for each in reversed(ahead):
                waiting.prepend_request(each)
        self._has_new = False
        yield
        for each in hidden:
            waiting.add_request(each)
