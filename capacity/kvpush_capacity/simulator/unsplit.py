"""A simulated load balancer, in front of engines that each serve whole requests."""

from collections.abc import Callable, Collection

from kvpush_capacity.balancer import Balancer, Policy
from kvpush_capacity.goodput import Served
from kvpush_capacity.simulator.client import Client
from kvpush_capacity.simulator.engine import Engine
from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.jobs import Job
from kvpush_capacity.traces.requests import TracedRequest


class LoadBalancer:
    _balancer: Balancer[Engine]

    def __init__(self, policy: Policy, events: Events, seed: int) -> None:
        self._policy, self._events, self._seed = policy, events, seed

    def set_engines(self, engines: Collection[Engine]) -> None:
        self._balancer = Balancer(self._policy, list(engines), self._seed)

    def serve(self, traced: TracedRequest, number: int, on_end: Callable[[Served], None]) -> Client:
        def end(served: Served) -> None:
            self._balancer.release(engine)
            on_end(served)

        engine, client = self._balancer.take(traced), Client(self._events, end)
        client.answer = Job(traced, client.on_token)
        engine.submit(client.answer)
        return client
