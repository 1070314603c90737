"""Follows an endpoint's requests and steps, to make its load reports. It does no I/O, and is given the time.

Its work in each step grows only with the requests that have room and no token yet. The others are read for a report.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from kvpush_connector.engine.pace import Pace, Step
from kvpush_connector.load_report import MOST_STREAMS, LoadReport, Sessions, Stream, Totals
from kvpush_connector.step_time import attention_pairs

MEMORY = 0.95  # the weight that earlier prompts keep in the cache's hit rate, as each new one is computed
PUSH_MEMORY = 0.8  # likewise, of earlier pushes in the link's rate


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
    new_share: float | None  # of its prompt, that its router expects to miss the cache
    has_room: bool = False
    position: int = 0  # where its next chunk starts
    computed: int = 0  # of its prompt
    began_at: float = 0.0

    @property
    def streamed_tokens(self) -> int:
        return self.request.output_tokens - self.first_outputs

    @property
    def context_tokens(self) -> int:
        return self.request.prompt_tokens + self.request.output_tokens


class LoadMeter:
    def __init__(self) -> None:
        self._pace = Pace()
        self._starting: dict[str, Entry] = {}  # by request id, here and below
        self._with_room: dict[str, Entry] = {}  # those of them that have their blocks
        self._streaming: dict[str, Entry] = {}  # the oldest first
        self._asked_tokens = self._ended_tokens = self._answer_steps = self._answers = 0
        self._computed = self._asked = 1.0  # recent prompt tokens, whose ratio is the share that missed the cache
        self._context_tokens = 0  # of the streams. Each step moves it on, and each report counts it again
        self._push_seconds = self._push_tokens = 0.0

    def request_arrived(
        self, request: MeteredRequest, answers: bool, receives: bool, new_share: float | None = None
    ) -> None:
        self._starting[request.id] = Entry(request, answers, receives, request.output_tokens, new_share)
        self._asked_tokens += 0 if receives else request.prompt_tokens

    def room_given(self, request_id: str, receives: bool) -> None:
        if (entry := self._starting.get(request_id)) and not entry.has_room:
            entry.has_room, entry.receives = True, receives
            self._with_room[request_id] = entry

    def request_ended(self, request_id: str) -> None:
        self._with_room.pop(request_id, None)
        if entry := self._starting.pop(request_id, None):
            self._note_hits(entry)
        elif entry := self._streaming.pop(request_id, None):
            self._context_tokens = max(0, self._context_tokens - entry.context_tokens)
            self._ended_tokens += entry.streamed_tokens
            self._answers += entry.streamed_tokens > 0

    def push_ended(self, tokens: int, seconds: float) -> None:
        self._push_tokens = PUSH_MEMORY * self._push_tokens + tokens
        self._push_seconds = PUSH_MEMORY * self._push_seconds + seconds

    def step_scheduled(self, scheduled: Mapping[str, int], now: float) -> None:
        prompt_tokens, prompts, pairs = 0, 0, 0.0
        for request_id in scheduled.keys() & self._starting.keys():
            entry, tokens = self._starting[request_id], scheduled[request_id]
            entry.position = entry.position or entry.request.finished_tokens  # its cache hit
            pairs += attention_pairs(entry.position, tokens)
            entry.computed, entry.position = entry.computed + tokens, entry.position + tokens
            prompt_tokens, prompts = prompt_tokens + tokens, prompts + (tokens > 1)
        self._answer_steps += len(scheduled) - prompts
        self._context_tokens += len(self._streaming) if scheduled else 0
        self._pace.step_scheduled(Step(sum(scheduled.values()), prompt_tokens, self._context_tokens, pairs), now)

    def step_ended(self, now: float) -> None:
        self._pace.step_ended(now)
        for entry in [each for each in self._with_room.values() if each.streamed_tokens]:
            del self._with_room[entry.request.id]
            self._note_hits(entry)
            entry.began_at, entry.first_outputs = now, entry.request.output_tokens
            self._streaming[entry.request.id] = self._starting.pop(entry.request.id)
            self._context_tokens += entry.context_tokens

    def report(
        self, used_tokens: int, now: float, sessions: Sessions | None = None, cut_off_from: tuple[str, ...] = ()
    ) -> LoadReport:
        """`used_tokens` is the room that is taken in the cache."""
        starting, streaming = list(self._starting.values()), list(self._streaming.values())
        count = min(len(streaming), MOST_STREAMS)
        some = (streaming[(2 * n + 1) * len(streaming) // (2 * count)] for n in range(count))
        answer_tokens = self._ended_tokens + sum(each.streamed_tokens for each in streaming)
        self._context_tokens = sum(each.context_tokens for each in streaming)
        left = [(each.request.prompt_tokens, self._left_to_compute(each)) for each in starting if not each.receives]
        light, heavy = self._pace.light.line(), self._pace.heavy.line()
        return LoadReport(
            step_seconds=light.at(self._context_tokens) if light else None,
            seconds_per_token=heavy.seconds if heavy else None,
            prompt_tokens=round(sum(tokens for _, tokens in left)),
            held_tokens=used_tokens + sum(each.request.prompt_tokens for each in starting if not each.has_room),
            coming_streams=sum(each.answers for each in starting),
            streams=len(streaming),
            some_streams=tuple(Stream(each.streamed_tokens, max(0.0, now - each.began_at)) for each in some),
            unread_seconds=max(0.0, self._pace.busy_seconds(now)),
            totals=Totals(
                self._asked_tokens,
                answer_tokens,
                self._answer_steps,
                self._answers,
                self._pace.prompt_seconds,
                self._pace.frozen_seconds,
            ),
            uncached_share=self._uncached_share,
            least_step_seconds=self._pace.least_step_seconds,
            prefill_leg_tokens=sum(each.request.prompt_tokens for each in starting if not each.answers),
            position=round(heavy.size) if heavy else 0,
            seconds_per_pair=heavy.slope if heavy else 0.0,
            seconds_per_context_token=light.slope if light else None,
            step_age_seconds=max(0.0, now - light.measured_at) if light else 0.0,
            token_age_seconds=max(0.0, now - heavy.measured_at) if heavy else 0.0,
            prompt_pairs=round(sum(attention_pairs(end - tokens, tokens) for end, tokens in left)),
            running_seconds=max(0.0, self._pace.running_seconds(now)),
            coming_context_tokens=sum(each.context_tokens for each in starting if each.answers),
            push_seconds_per_token=self._push_seconds / self._push_tokens if self._push_tokens else None,
            sessions=sessions or Sessions(),
            cut_off_from=cut_off_from,
        )

    @property
    def _uncached_share(self) -> float:
        return min(1.0, self._computed / self._asked)

    def _left_to_compute(self, entry: Entry) -> float:
        if entry.has_room:
            return max(0, entry.request.prompt_tokens - entry.request.finished_tokens)
        return entry.request.prompt_tokens * (self._uncached_share if entry.new_share is None else entry.new_share)

    def _note_hits(self, entry: Entry) -> None:
        if entry.streamed_tokens and not entry.receives:
            self._computed = MEMORY * self._computed + entry.computed
            self._asked = MEMORY * self._asked + entry.request.prompt_tokens
