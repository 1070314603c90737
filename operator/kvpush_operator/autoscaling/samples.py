"""Turns the counters of routers and engines into one sample of the load for each round.

Only those that answered in this round count, so a dead engine leaves nothing behind. Work counts wherever it ran, so
a prompt that decode computed is still a need for prefill.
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
    """The first six are for each second since the last round. The rest are as they are now."""

    at: float
    prompt_tokens: float = 0.0  # uncached ones that were asked for, even if they then waited or were refused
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


class Sampler:
    def __init__(self) -> None:
        self._routers: dict[str, Demand] = {}
        self._endpoints: dict[str, LoadReport] = {}  # by engine id, which a restart changes
        self._read_at = 0.0

    def sample(self, readings: Readings, now: float) -> Sample | None:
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
        for role in Role:
            for identity, load in reports[role]:
                weight = len(readings.endpoints[role]) / len(reports[role])  # it stands in for the silent ones too
                _add_flow(sample, endpoints.get(identity.engine_id, load), load, weight / seconds)
                _add_backlog(sample, role, load, weight)
        # Decode's own share is no guide while prefill serves, since it computes mostly prompts that it has cached.
        uncached = fmean(load.uncached_share for _, load in reports[Role.PREFILL] or reports[Role.DECODE])
        for uid, demand in self._routers.items():
            before = routers.get(uid, demand)
            sample.prompt_tokens += uncached * (demand.unplaced_tokens - before.unplaced_tokens) / seconds
            sample.not_begun += (demand.unplaced_requests - before.unplaced_requests) / seconds
            sample.placed += (demand.placed_requests - before.placed_requests) / seconds
            sample.waiting_tokens += uncached * demand.queued_tokens
            sample.waiting_requests += demand.queued_requests
        return sample


def _add_flow(sample: Sample, before: LoadReport, load: LoadReport, weight: float) -> None:
    old, new = before.totals, load.totals
    sample.prompt_tokens += weight * load.uncached_share * (new.prompt_tokens - old.prompt_tokens)
    sample.answer_steps += weight * (new.answer_steps - old.answer_steps)
    sample.answer_tokens += weight * (new.answer_tokens - old.answer_tokens)
    sample.begun += weight * (new.answers - old.answers + load.streams - before.streams)
    sample.not_begun += weight * (load.coming_streams - before.coming_streams)


def _add_backlog(sample: Sample, role: Role, load: LoadReport, weight: float) -> None:
    sample.waiting_tokens += weight * load.prompt_tokens
    sample.waiting_requests += weight * load.coming_streams
    if role is Role.DECODE:
        sample.decode_streams += weight * load.streams
        sample.decode_coming_streams += weight * load.coming_streams
        sample.decode_held_tokens += weight * load.held_tokens
