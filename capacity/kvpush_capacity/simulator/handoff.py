"""One simulated push: prefill sends each chunk once it is computed and decode has room, less what decode has cached."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvpush_capacity.simulator.engine import Engine
from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.jobs import Job


@dataclass
class Handoff:
    events: Events
    prefill: Engine
    decode: Engine
    answer: Job  # the decode leg
    starts_early: bool  # the client gets prefill's token before the KV has landed
    on_prefilled: Callable[[], None]
    on_landed: Callable[[], None]
    gives_up_copy: bool
    sent_tokens: int = 0

    def start(self, lender: Engine | None, new_share: float | None) -> None:
        self.answer.awaits_kv_from = self.prefill.identity.name
        leg = Job(self.answer.traced, self._end_prefill, self._send, self.answer, goes_first=self.answer.goes_first)
        leg.anchors, leg.new_share = self.answer.anchors, new_share
        self.prefill.submit(leg, lender)

    def _send(self, leg: Job) -> float:
        if not self.answer.has_room:
            return 0
        start = max(self.sent_tokens, self.answer.cached_tokens)
        self.sent_tokens = max(start, leg.finished_tokens)
        return self.prefill.push(self.sent_tokens - start)

    def _end_prefill(self, leg: Job) -> None:
        self.on_prefilled()
        if self.answer.has_room:
            self._send_the_rest(leg)
        else:
            self.answer.on_room.append(partial(self._send_the_rest, leg))

    def _send_the_rest(self, leg: Job) -> None:
        if self.starts_early:
            self.decode.between_steps(partial(self.answer.on_token, leg))
        seconds = self._send(leg) + self.decode.hardware.landing_seconds
        self.events.after(seconds, partial(self.decode.between_steps, partial(self._land, leg)))

    def _land(self, leg: Job) -> None:
        self.decode.receive(self.answer, self.starts_early)
        self.events.after(0, partial(self.prefill.free, leg))
        if self.gives_up_copy:
            self.events.after(0, partial(self.prefill.give_up_copy, leg))
        self.on_landed()
