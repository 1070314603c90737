"""Follows an endpoint's requests and steps, to make its load reports. It does no I/O, and is given the time.

Its work in each step grows only with the requests that have room and no token yet. The others are read for a report.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from kvpush_connector.engine.pace import Pace
from kvpush_connector.load_report import MOST_STREAMS, LoadReport, Stream, Totals

MEMORY = 0.95  # the weight that earlier prompts keep in the cache's hit rate, as each new one is computed


class MeteredRequest(Protocol):
    id: str

    @property
    def prompt_tokens(self) -> int: ...
    @property
    def finished_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...


@dataclass
class Entry:
    request: MeteredRequest
    answers: bool  # false for a prefill leg
    receives: bool  # its prompt's KV
    first_outputs: int  # the tokens that it had when it came, and later those that it had when its stream began
    has_room: bool = False
    computed: int = 0  # of its prompt
    began_at: float = 0.0

    @property
    def streamed_tokens(self) -> int:
        return self.request.output_tokens - self.first_outputs


class LoadMeter:
    def __init__(self) -> None:
        self._pace = Pace()
        self._starting: dict[str, Entry] = {}  # by request id, here and below
        self._with_room: dict[str, Entry] = {}  # those of them that have their blocks
        self._streaming: dict[str, Entry] = {}  # the oldest first
        self._asked_tokens = self._ended_tokens = self._answer_steps = self._answers = 0
        self._computed = self._asked = 1.0  # recent prompt tokens, whose ratio is the share that missed the cache

    def request_arrived(self, request: MeteredRequest, answers: bool, receives: bool) -> None:
        self._starting[request.id] = Entry(request, answers, receives, request.output_tokens)
        self._asked_tokens += 0 if receives else request.prompt_tokens

    def room_given(self, request_id: str, receives: bool) -> None:
        if (entry := self._starting.get(request_id)) and not entry.has_room:
            entry.has_room, entry.receives = True, receives
            self._with_room[request_id] = entry

    def request_ended(self, request_id: str) -> None:
        self._with_room.pop(request_id, None)
        if entry := self._starting.pop(request_id, None):
            self._note_hits(entry)
        elif (entry := self._streaming.pop(request_id, None)) and entry.streamed_tokens:
            self._ended_tokens += entry.streamed_tokens
            self._answers += 1

    def step_scheduled(self, scheduled: Mapping[str, int], now: float) -> None:
        prompt_tokens = prompts = 0
        for request_id in scheduled.keys() & self._starting.keys():
            self._starting[request_id].computed += scheduled[request_id]
            prompt_tokens, prompts = prompt_tokens + scheduled[request_id], prompts + (scheduled[request_id] > 1)
        self._answer_steps += len(scheduled) - prompts
        self._pace.step_scheduled(sum(scheduled.values()), prompt_tokens, now)

    def step_ended(self, now: float) -> None:
        self._pace.step_ended(now)
        for entry in [each for each in self._with_room.values() if each.streamed_tokens]:
            del self._with_room[entry.request.id]
            self._note_hits(entry)
            entry.began_at, entry.first_outputs = now, entry.request.output_tokens
            self._streaming[entry.request.id] = self._starting.pop(entry.request.id)

    def report(self, used_tokens: int, now: float) -> LoadReport:
        """`used_tokens` is the room that is taken in the cache."""
        starting, streaming = list(self._starting.values()), list(self._streaming.values())
        count = min(len(streaming), MOST_STREAMS)
        some = (streaming[(2 * n + 1) * len(streaming) // (2 * count)] for n in range(count))
        answer_tokens = self._ended_tokens + sum(each.streamed_tokens for each in streaming)
        return LoadReport(
            *self._pace.estimate(),
            prompt_tokens=round(sum(self._left_to_compute(each) for each in starting if not each.receives)),
            held_tokens=used_tokens + sum(each.request.prompt_tokens for each in starting if not each.has_room),
            coming_streams=sum(each.answers for each in starting),
            streams=len(streaming),
            some_streams=tuple(Stream(each.streamed_tokens, max(0.0, now - each.began_at)) for each in some),
            unread_seconds=max(0.0, self._pace.busy_seconds(now)),
            totals=Totals(self._asked_tokens, answer_tokens, self._answer_steps, self._answers),
            uncached_share=self._uncached_share,
            least_step_seconds=self._pace.least_step_seconds,
            prefill_leg_tokens=sum(each.request.prompt_tokens for each in starting if not each.answers),
        )

    @property
    def _uncached_share(self) -> float:
        return min(1.0, self._computed / self._asked)

    def _left_to_compute(self, entry: Entry) -> float:
        if entry.has_room:
            return max(0, entry.request.prompt_tokens - entry.request.finished_tokens)
        return entry.request.prompt_tokens * self._uncached_share

    def _note_hits(self, entry: Entry) -> None:
        if entry.streamed_tokens and not entry.receives:
            self._computed = MEMORY * self._computed + entry.computed
            self._asked = MEMORY * self._asked + entry.request.prompt_tokens
