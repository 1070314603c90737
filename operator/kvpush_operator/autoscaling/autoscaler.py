"""One resource's autoscaler. It remembers the load of the last minutes, and says what the counts should be."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import AutoscalingStatus, Wakefulness
from kvpush_operator.autoscaling.capacity import capacity_of
from kvpush_operator.autoscaling.counts import Claim, next_counts
from kvpush_operator.autoscaling.needs import LATEST_SECONDS, Need, need_of
from kvpush_operator.autoscaling.samples import Readings, Sample, Sampler
from kvpush_operator.autoscaling.sessions import need_for_sessions
from kvpush_operator.autoscaling.sleep import Sleep
from kvpush_operator.plan.counts import count_limits

PERIOD_SECONDS = 5
# Every span of time follows the time that an engine takes to start, since that is what a mistake costs.
SHORTEST_START_SECONDS = 45
MEMORY_STARTS = 2  # of samples
LIMIT_STARTS = 2  # for which a limit is still named after it has last held a role back
HOLD_STARTS = 0.5  # for which a need must have stayed low before its role shrinks
SETTLE_STARTS = 3  # for which a role that has grown does not shrink, and nor does one under a new leader
LONGEST_GAP_SECONDS = 60  # in the samples, after which the wait to shrink begins again
LIMITED = "ScalingLimited"
NO_REPORTS = "The counts are held, because the engines report no load. If they are old, change engine.restartToken."


@dataclass(frozen=True)
class Engines:
    """What the resource has now."""

    counts: Mapping[Role, int]  # that it is to have while awake
    held_gpus: Mapping[Role, int]  # by its pods, whatever their state or revision
    start_seconds: float  # from a pod's creation until it serves
    is_rolling: bool = False


@dataclass(frozen=True)
class Decision:
    status: AutoscalingStatus
    events: list[tuple[str, str]]  # the reason and the message of each


class Autoscaler:
    """Its lasting state is the status, so a new one goes on from the counts of the last."""

    def __init__(self, now: float) -> None:
        self._sampler, self._sleep, self._samples = Sampler(), Sleep(now), deque[Sample]()
        self._needs = {role: deque[tuple[float, float]]() for role in Role}
        self._none_served_at, self._limited_at = now, dict[str, float]()
        self._grown_at, self._counts = dict.fromkeys(Role, now), dict[Role, int]()

    def decide(
        self, spec: Spec, before: AutoscalingStatus, engines: Engines, readings: Readings, now: float
    ) -> Decision:
        state, events = self._next_state(spec, before, engines, readings, now)
        counts, limit = dict(engines.counts), None
        for role in (role for role in Role if spec.role(role).autoscaling and state is not Wakefulness.ASLEEP):
            if (decided := getattr(before, role)) and decided != counts[role]:  # an edit of the limits has overruled it
                reason = "ScaledUp" if counts[role] > decided else "ScaledDown"
                events.append((reason, f"Scaled {role} from {decided} to {counts[role]}: its limits have changed."))
        if state is Wakefulness.ASLEEP:
            self._samples.clear()
            self._limited_at.clear()
            counts = {role: count_limits(spec.role(role))[0] for role in Role}
        elif any(spec.role(role).autoscaling for role in Role):
            counts, reasons, limit = self._size(spec, engines, readings, now)
            for role in (role for role in Role if counts[role] != engines.counts[role]):
                reason = "ScaledUp" if counts[role] > engines.counts[role] else "ScaledDown"
                events.append(
                    (reason, f"Scaled {role} from {engines.counts[role]} to {counts[role]}: {reasons[role]}.")
                )
        if limit and limit != before.limit:
            events.append((LIMITED, limit))
        wanted = {str(role): counts[role] for role in Role if spec.role(role).autoscaling}
        message = " ".join(text for reason, text in events if reason != LIMITED) or before.message
        return Decision(AutoscalingStatus(state=state, message=message, limit=limit, **wanted), events)

    def _next_state(
        self, spec: Spec, before: AutoscalingStatus, engines: Engines, readings: Readings, now: float
    ) -> tuple[Wakefulness | None, list[tuple[str, str]]]:
        if not (idle_seconds := spec.autoscaling.idle_seconds_to_zero):
            self._sleep = Sleep(now)
            return None, []
        serving = [bool(readings.endpoints.get(role)) for role in Role if engines.counts[role]]
        self._none_served_at = self._none_served_at if any(serving) else now
        is_up = all(serving) or now - self._none_served_at > 2 * engines.start_seconds  # one role may never start
        was = before.state or Wakefulness.AWAKE
        state = self._sleep.next_state(was, readings.routers.values(), is_up, engines.is_rolling, idle_seconds, now)
        messages = {
            Wakefulness.ASLEEP: f"Stopping every engine, because there has been no request for {idle_seconds} s.",
            Wakefulness.WAKING: "Starting the engines, because a request has come.",
            Wakefulness.AWAKE: "The engines serve again.",
        }
        return state, [] if state is was else [(state, messages[state])]

    def _size(
        self, spec: Spec, engines: Engines, readings: Readings, now: float
    ) -> tuple[dict[Role, int], dict[Role, str], str | None]:
        """Returns the counts, the reason for each, and what limits them."""
        start_seconds = max(SHORTEST_START_SECONDS, engines.start_seconds)
        if sample := self._sampler.sample(readings, bool(spec.prefill.autoscaling), now):
            self._samples.append(sample)
        while self._samples and now - self._samples[0].at > MEMORY_STARTS * start_seconds:
            self._samples.popleft()
        samples, needs, limits = list(self._samples), dict[Role, Need](), list[str]()
        has_enough = sample and len(samples) > 1 and now - samples[0].at >= LATEST_SECONDS / 2
        for role in (role for role in Role if has_enough and spec.role(role).autoscaling):
            if capacity := capacity_of(role, spec, readings, samples):
                needs[role] = need_of(role, samples, capacity, start_seconds)
                limits += filter(None, [capacity.limit])
            elif not any(
                each.placed or each.not_begun or each.answer_steps or each.waiting_requests for each in samples
            ):
                needs[role] = Need(0, "there are no requests")
        if (own := needs.get(Role.DECODE)) and (for_sessions := need_for_sessions(spec, readings)):
            needs[Role.DECODE] = max(own, for_sessions, key=attrgetter("engines"))
        claims = {role: self._claim(role, spec, engines, needs.get(role), start_seconds, now) for role in Role}
        counts = next_counts(claims, spec.autoscaling.max_gpus)
        reasons = {role: f"it needs {need.engines:.1f} engines, as {need.reason}" for role, need in needs.items()}
        for role, claim in claims.items():
            if counts[role] < min(claim.count, claim.wanted):
                reasons[role] = "the other role needs the GPUs more, within autoscaling.maxGPUs"
            if claim.need > claim.most:
                limits.append(f"The load needs more {role} engines than {role}.autoscaling.maxReplicas.")
            elif counts[role] < claim.wanted and not any(
                claims[r].held_gpus > counts[r] * claims[r].gpus for r in Role
            ):
                limits.append(f"The load needs more {role} engines than autoscaling.maxGPUs has room for.")
        if any(each and not each.load for r in Role if not readings.reports(r) for each in readings.endpoints[r]):
            limits.append(NO_REPORTS)
        # A limit outlasts its cause for a while, so that it does not come and go with each burst.
        noted = self._limited_at | dict.fromkeys(limits, now)
        self._limited_at = {limit: at for limit, at in noted.items() if now - at < LIMIT_STARTS * start_seconds}
        return counts, reasons, " ".join(self._limited_at) or None

    def _claim(
        self, role: Role, spec: Spec, engines: Engines, need: Need | None, start_seconds: float, now: float
    ) -> Claim:
        count, own, lately = engines.counts[role], spec.role(role), self._needs[role]
        if count > self._counts.get(role, count):
            self._grown_at[role] = now
        self._counts[role] = count
        if (need and need.is_only_a_floor) or (lately and now - lately[-1][0] > LONGEST_GAP_SECONDS):
            lately.clear()
        if need is None:
            return Claim(count, count, count, own.gpus, engines.held_gpus[role])
        lately.append((now, need.engines))
        has_watched = now - lately[0][0] >= HOLD_STARTS * start_seconds
        while len(lately) > 1 and now - lately[1][0] >= HOLD_STARTS * start_seconds:
            lately.popleft()
        may_shrink = has_watched and now - self._grown_at[role] >= SETTLE_STARTS * start_seconds
        highest = max(engines for _, engines in lately) if may_shrink else None
        return Claim(count, *count_limits(own), own.gpus, engines.held_gpus[role], need.engines, highest)
