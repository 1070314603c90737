"""Puts a request ahead of the others that wait in vLLM's scheduler, under either of its policies.

vLLM tells a connector of a request just before it joins the queue. So the move is made by a wrapper around the call
that adds it, which the first request to arrive puts in place: the scheduler does not exist when the connector is made.
vLLM still takes first the requests that it has preempted, or whose KV has come.
"""

from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.request import Request

FIRST_PRIORITY = -1  # routers give the others none, which is 0


class WaitingLine:
    def __init__(self, engine: protocols.BuiltEngineCore) -> None:
        self._engine, self._is_hooked = engine, False
        self._ahead: list[protocols.VllmRequest] = []  # those that have been moved and may still wait, in order

    def request_arrived(self, request: Request, goes_first: bool) -> None:
        if not self._is_hooked:
            self._hook(self._engine.scheduler)
        if goes_first:
            request.raw.priority = FIRST_PRIORITY
            self._ahead.append(request.raw)

    def _hook(self, scheduler: protocols.Scheduler) -> None:
        add_request, self._is_hooked = scheduler.add_request, True

        def add_and_reorder(request: protocols.VllmRequest) -> None:
            add_request(request)
            if self._ahead and self._ahead[-1] is request:
                waiting = set(map(id, scheduler.waiting))
                self._ahead = [each for each in self._ahead if id(each) in waiting]
                for each in reversed(self._ahead):
                    scheduler.waiting.remove_request(each)
                    scheduler.waiting.prepend_request(each)

        scheduler.add_request = add_and_reorder  # type: ignore[method-assign]
