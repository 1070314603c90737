"""Turns the counters of routers and engines into one sample of the load for each round.

Only those that answered in this round count, so a dead engine leaves nothing behind. Work counts wherever it ran, so
a prompt that was moved to decode is still a need for prefill. One that is never split is decode's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvpush_common.router_contract import Demand
from kvpush_connector.contract import Identity, Role
from kvpush_connector.load_report import LoadReport


@dataclass(frozen=True)
class Readings:
    """One round's answers. None stands for one that should have answered, and did not."""

    routers: Mapping[str, Demand | None]  # by pod uid
    endpoints: Mapping[Role, Sequence[Identity | None]]  # of the engines that serve

    def reports(self, role: Role) -> list[tuple[Identity, LoadReport]]:
        return [(each, each.load) for each in self.endpoints.get(role, ()) if each and each.load]


@dataclass
class Sample:
    """The first seven are for each second since the last round. The rest are as they are now."""

    at: float
    prompt_tokens: float = 0.0  # uncached ones that were asked for, even if they then waited or were refused
    own_prompt_tokens: float = 0.0  # that decode computed, and that more prefill engines would not take from it
    answer_steps: float = 0.0  # one for each stream in each step
    answer_tokens: float = 0.0
    begun: float = 0.0  # answers
    not_begun: float = 0.0  # how many more requests came than answers began
    placed: float = 0.0
    waiting_tokens: float = 0.0  # uncached, in the routers' queues and on the engines
    waiting_requests: float = 0.0
    decode_streams: float = 0.0
    decode_coming_streams: float = 0.0  # they hold room while prefill computes their prompts
    decode_held_tokens: float = 0.0

    @property
    def decode_tokens(self) -> float:
        """All that decode's steps have to compute."""
        return self.answer_steps + self.own_prompt_tokens


class Sampler:
    def __init__(self) -> None:
        self._routers: dict[str, Demand] = {}
        self._endpoints: dict[str, LoadReport] = {}  # by engine id, which a restart changes
        self._read_at = 0.0

    def sample(self, readings: Readings, prefill_may_grow: bool, now: float) -> Sample | None:
        """Returns None if this round and the last do not show the load, as when the engines make no reports."""
        reports = {role: readings.reports(role) for role in Role}
        routers, endpoints, seconds = self._routers, self._endpoints, now - self._read_at
        self._routers = {uid: demand for uid, demand in readings.routers.items() if demand}
        self._endpoints = {identity.engine_id: load for role in Role for identity, load in reports[role]}
        self._read_at = now
        is_blind = any(readings.endpoints.get(role) and not reports[role] for role in Role)
        if is_blind or seconds <= 0 or not endpoints.keys() & self._endpoints.keys():
            return None
        sample = Sample(now)
        flows = dict.fromkeys(Role, 0.0)  # of uncached prompt tokens
        for role in Role:
            for identity, load in reports[role]:
                weight = len(readings.endpoints[role]) / len(reports[role])  # it stands in for the silent ones too
                before = endpoints.get(identity.engine_id, load)
                asked = load.totals.prompt_tokens - before.totals.prompt_tokens
                flows[role] += weight * load.uncached_share * asked / seconds
                _add_answers(sample, before, load, weight / seconds)
                _add_backlog(sample, role, load, weight)
        # Decode's own share is no guide while prefill serves, since it computes mostly prompts that it has cached.
        uncached = fmean(load.uncached_share for _, load in reports[Role.PREFILL] or reports[Role.DECODE])
        own, moved, newly_waiting_on_engines = 0, 0, sample.not_begun
        for uid, demand in self._routers.items():
            earlier = routers.get(uid, demand)
            earlier = demand if demand.placed_requests < earlier.placed_requests else earlier  # it has restarted
            _add_demand(sample, earlier, demand, uncached, seconds)
            own += demand.decodes_own_tokens - earlier.decodes_own_tokens
            moved += demand.moved_tokens - earlier.moved_tokens
        # Engines do not count an answer of one token as a stream.
        sample.begun = max(sample.begun, sample.placed - newly_waiting_on_engines)
        moved_share = moved / (own + moved) if prefill_may_grow and moved > 0 and own >= 0 else 0.0
        sample.prompt_tokens += flows[Role.PREFILL] + moved_share * flows[Role.DECODE]
        sample.own_prompt_tokens = (1 - moved_share) * flows[Role.DECODE]
        return sample


def _add_demand(sample: Sample, before: Demand, demand: Demand, uncached: float, seconds: float) -> None:
    sample.prompt_tokens += uncached * (demand.unplaced_tokens - before.unplaced_tokens) / seconds
    sample.not_begun += (demand.unplaced_requests - before.unplaced_requests) / seconds
    sample.placed += (demand.placed_requests - before.placed_requests) / seconds
    sample.waiting_tokens += uncached * demand.queued_tokens
    sample.waiting_requests += demand.queued_requests


def _add_answers(sample: Sample, before: LoadReport, load: LoadReport, weight: float) -> None:
    old, new = before.totals, load.totals
    sample.answer_steps += weight * (new.answer_steps - old.answer_steps)
    sample.answer_tokens += weight * (new.answer_tokens - old.answer_tokens)
    sample.begun += weight * (new.answers - old.answers + load.streams - before.streams)
    sample.not_begun += weight * (load.coming_streams - before.coming_streams)


def _add_backlog(sample: Sample, role: Role, load: LoadReport, weight: float) -> None:
    sample.waiting_tokens += weight * load.prompt_tokens * (role is Role.PREFILL)
    sample.waiting_requests += weight * load.coming_streams
    if role is Role.DECODE:
        sample.decode_streams += weight * load.streams
        sample.decode_coming_streams += weight * load.coming_streams
        sample.decode_held_tokens += weight * max(0, load.held_tokens - load.prefill_leg_tokens)
