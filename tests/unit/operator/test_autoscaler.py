"""The autoscaler, against a fleet that is only arithmetic: each engine does so much a second, and the rest queues."""

import random
from dataclasses import dataclass

import pytest

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import System
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_common.router_contract import Demand
from kvpush_connector.contract import Connector, Identity, Layout, Role
from kvpush_connector.load_report import LoadReport, Sessions, Totals
from kvpush_lab.flaps import Change, count_flaps
from kvpush_lab.simulator.day import arrivals, autoscaled_spec, serve_autoscaled
from kvpush_operator.api.resource import read_inference
from kvpush_operator.api.status import AutoscalingStatus, Wakefulness
from kvpush_operator.autoscaling.autoscaler import PERIOD_SECONDS, Autoscaler, Engines
from kvpush_operator.autoscaling.counts import Claim, next_counts
from kvpush_operator.autoscaling.measured import LastMinute, engine_status
from kvpush_operator.autoscaling.samples import Readings, Sampler
from kvpush_operator.autoscaling.sessions import need_for_sessions
from kvpush_operator.autoscaling.start_time import longest_load_seconds, start_seconds
from kvpush_operator.views.pods import Pod
from kvpush_router.settings import Roles
from tests.support.resources import resource

P, D = Role.PREFILL, Role.DECODE
START, AUTOSCALED = 240, {"autoscaling": {"maxReplicas": 40}}
PROMPT_TOKENS_A_SECOND, STEPS_A_SECOND = 5000, 1000  # of one engine. Its batch is 32, and a step takes 32 ms
PACE = {"step_seconds": 0.032, "least_step_seconds": 0.032}


@dataclass
class Load:
    """In engines that it would keep fully busy."""

    prefills: float
    decodes: float
    requests: float = 10


class World:
    def __init__(self, prefills=1, decodes=1, **spec):
        self.spec = read_inference(resource(**{"prefill": AUTOSCALED, "decode": AUTOSCALED} | spec)).spec
        self.now, self.status, self.events, self.changes = 0, AutoscalingStatus(), [], []
        self.counts, self.ready_at = {P: prefills, D: decodes}, {P: [0] * prefills, D: [0] * decodes}
        self.has_room, self.makes_reports, self.router_answers = True, True, True
        self.is_rolling, self.silent_every = False, 0
        self._totals, self._unplaced, self._placed, self._asked_at = {}, [0, 0], 0, None
        self.restart()

    def restart(self):
        self._autoscaler = Autoscaler(self.now)

    def run(self, seconds, load):
        for _ in range(seconds // PERIOD_SECONDS):
            self.now += PERIOD_SECONDS
            readings = self._serve(load(self.now) if callable(load) else load)
            held = {role: self.counts[role] * self.spec.role(role).gpus for role in Role}
            engines = Engines(dict(self.counts), held, START, self.is_rolling)
            decision = self._autoscaler.decide(self.spec, self.status, engines, readings, self.now)
            self.status, self.events = decision.status, self.events + decision.events
            for role in Role:
                self._scale(role, getattr(self.status, role) or self.counts[role])
        return self.counts[P], self.counts[D]

    def _scale(self, role, count):
        if count != self.counts[role]:
            self.changes.append(Change(self.now, role, self.counts[role], count))
        self.counts[role], is_asleep = count, self.status.state is Wakefulness.ASLEEP
        new = [self.now + START if self.has_room else float("inf")] * count
        self.ready_at[role] = [] if is_asleep else (self.ready_at[role] + new)[:count]

    def _serve(self, load):
        """What the engines have no time for is refused by the router."""
        serving = {role: [n for n, at in enumerate(self.ready_at[role]) if at <= self.now] for role in Role}
        share = min(1, len(serving[P]) / max(load.prefills, 1e-9), len(serving[D]) / max(load.decodes, 1e-9))
        requests, tokens = load.requests * PERIOD_SECONDS, load.prefills * PROMPT_TOKENS_A_SECOND * PERIOD_SECONDS
        self._placed += round(share * requests)
        self._unplaced = [
            old + round((1 - share) * new) for old, new in zip(self._unplaced, (requests, tokens), strict=True)
        ]
        self._asked_at = self.now if requests else self._asked_at
        idle = None if self._asked_at is None else self.now - self._asked_at
        demand = Demand(idle, 0, 0, *self._unplaced, self._placed)
        steps = load.decodes * STEPS_A_SECOND * PERIOD_SECONDS
        work = {P: (tokens, 0, 0, 0), D: (0, steps, steps, requests)}
        endpoints = {
            role: [
                self._report(role, n, [share * each / len(serving[role]) for each in work[role]]) for n in serving[role]
            ]
            for role in Role
        }
        if self.silent_every and self.now % self.silent_every == 0:
            endpoints[P] = [None] * len(endpoints[P])
        return Readings({"router": demand if self.router_answers else None}, endpoints)

    def _report(self, role, number, work):
        name = f"{role}-{number}.{self.ready_at[role][number]}"
        self._totals[name] = [old + new for old, new in zip(self._totals.get(name, [0] * 4), work, strict=True)]
        per_token = 1 / PROMPT_TOKENS_A_SECOND - 0.032 / 2048 if role is P else None
        load = LoadReport(**PACE, seconds_per_token=per_token, totals=Totals(*map(round, self._totals[name])))
        more = {"layout": Layout(64, 2048, 4096, "bfloat16"), "load": load if self.makes_reports else None}
        return Identity(name, role, Connector.KV_PUSH, "", 1, 1, "", 10**6, 32, **more)


def test_each_role_grows_at_once_to_a_load_that_the_routers_are_refusing_and_says_why():
    world = World()
    assert world.run(30, Load(5, 2.5)) == (6, 3)
    assert world.run(1800, Load(5, 2.5)) == (6, 3)  # so engines that were starting were not asked for twice
    assert world.events[0][0] == "ScaledUp" and "from 1 to 6: it needs 5.7 engines" in world.events[0][1]
    assert "25,000 uncached prompt tokens a second" in world.events[0][1]


def test_engines_are_ready_before_a_steady_rise_needs_them():
    world = World(3, 3)
    for _ in range(30):
        world.run(60, lambda now: Load(2 + max(0, now - 300) / 300, 2))
        assert world.now < 1000 or sum(at <= world.now for at in world.ready_at[P]) * 0.9 >= 1 + world.now / 300


def test_one_step_up_is_not_taken_for_a_trend():
    world = World(3, 3)
    world.run(2400, lambda now: Load(2 if now < 700 else 6, 2))
    assert max(change.after for change in world.changes) == 7 and not count_flaps(world.changes, 2400)


@pytest.mark.parametrize("mean", [0.8, 0.9, 1.0, 1.7, 1.8])
def test_a_noisy_load_near_the_edge_of_a_count_does_not_flap(mean):
    world, chance = World(2, 2), random.Random(1)
    world.run(3600, lambda _: Load(mean * chance.uniform(0.85, 1.15), mean * chance.uniform(0.9, 1.1)))
    assert not count_flaps(world.changes, 3600)


def test_recurring_bursts_keep_the_engines_that_they_need():
    world = World(6, 1)
    assert world.run(1800, lambda now: Load(5 if now % 120 < 30 else 0.5, 0.5))[0] >= 5
    assert not count_flaps(world.changes, 1800)


def test_a_pending_pod_freezes_nothing():
    world = World()
    world.has_room = False
    assert world.run(600, Load(1.5, 0.5)) == (2, 1)
    assert world.run(600, Load(3, 1.5)) == (4, 2)
    assert world.run(1200, Load(0.5, 0.5)) == (1, 1)


def test_objectives_that_no_count_can_meet_are_named_once_and_not_chased():
    world = World(objectives={"timeToFirstTokenMilliseconds": 20, "timePerOutputTokenMilliseconds": 10})
    assert world.run(1800, Load(1.5, 1.5)) == (2, 2)
    assert "20 ms to the first token" in world.status.limit and "10 ms for each token" in world.status.limit
    assert [reason for reason, _ in world.events].count("ScalingLimited") == 1


def test_an_engine_that_has_died_leaves_no_load_behind():
    world = World(4, 4)
    world.run(600, Load(3, 3))
    world.ready_at[D][1] = float("inf")
    assert world.run(900, Load(0.5, 0.5)) == (1, 1)


def test_an_outage_of_prefill_does_not_shrink_decode():
    world = World(3, 8)
    world.run(900, Load(2.5, 6.8))
    world.ready_at[P] = [world.now + 600] * 3
    world.run(1200, Load(2.5, 6.8))
    assert not [change for change in world.changes if change.after < change.before]


def test_a_missed_report_now_and_then_does_not_keep_a_role_from_shrinking():
    world = World(1, 8)
    world.silent_every = 100
    assert world.run(1200, Load(0.5, 0.5)) == (1, 1)


def test_a_routers_restart_is_no_fall_in_the_load():
    sampler, report = Sampler(), Identity("p.1", P, Connector.KV_PUSH, "", 1, 1, load=LoadReport())
    sampler.sample(Readings({"a": Demand(0, 0, 0, 900, 10**6, 5000)}, {P: [report]}), True, 0)
    sample = sampler.sample(Readings({"a": Demand(0, placed_requests=3)}, {P: [report]}), True, 5)
    assert (sample.prompt_tokens, sample.not_begun, sample.placed) == (0, 0, 0)


def test_a_load_at_the_edge_of_the_budget_is_reported_once():
    world, chance = World(2, 2, autoscaling={"maxGPUs": 4}), random.Random(1)
    world.run(3600, lambda _: Load(1.72 * chance.uniform(0.8, 1.2), 1.5))
    assert 1 <= [reason for reason, _ in world.events].count("ScalingLimited") <= 2


def test_larger_engines_of_an_old_revision_count_against_the_budget():
    claims = {P: Claim(1, 1, 20, 1, held_gpus=1, need=9), D: Claim(2, 1, 20, 1, held_gpus=8, need=2)}
    assert next_counts(claims, 10) == {P: 2, D: 2}


def test_a_new_leader_keeps_the_counts_until_it_has_watched_for_a_while():
    world = World()
    world.run(900, Load(5, 2.5))
    world.restart()
    assert world.run(600, Load(0.5, 0.5)) == (6, 3)
    assert world.run(300, Load(0.5, 0.5)) == (1, 1)


def test_engines_that_report_no_load_keep_their_counts():
    world = World(3, 3)
    world.makes_reports = False
    assert world.run(1800, Load(0.1, 0.1)) == (3, 3) and "restartToken" in world.status.limit


def test_gpus_move_to_the_role_that_needs_them_more():
    world = World(decode=AUTOSCALED | {"parallelism": {"tensor": 2}}, autoscaling={"maxGPUs": 8})
    assert world.run(900, Load(5, 0.5)) == (6, 1)
    assert world.run(1200, Load(3, 4)) == (2, 3) and "maxGPUs" in world.status.limit
    assert not count_flaps([change for change in world.changes if change.at > 900], 3600)


def test_no_counts_overdraw_the_budget_or_leave_the_limits_and_a_steady_need_comes_to_rest():
    chance = random.Random(1)
    for _ in range(500):
        gpus, needs = (
            {role: draw() for role in Role} for draw in (lambda: chance.choice((1, 2, 8)), lambda: 9 * chance.random())
        )
        counts = {role: chance.randint(1, 6) for role in Role}
        budget, seen = sum(counts[role] * gpus[role] for role in Role) + chance.randint(0, 9), []
        for _ in range(8):
            before = counts
            claims = {
                role: Claim(counts[role], 1, 7, gpus[role], counts[role] * gpus[role], needs[role], needs[role])
                for role in Role
            }
            seen.append(counts := next_counts(claims, budget))
            assert sum(max(counts[role], before[role]) * gpus[role] for role in Role) <= budget  # the old ones drain
            assert all(1 <= count <= 7 for count in counts.values())
        assert seen[-1] == seen[-2]


def test_an_idle_model_sleeps_and_a_request_that_gave_up_still_gets_it_started():
    world, nothing = World(autoscaling={"idleSecondsToZero": 60}), Load(0, 0, 0)
    world.run(600, Load(2, 2))
    world.run(55, nothing)
    assert world.status.state is Wakefulness.AWAKE
    assert world.run(10, nothing) == (1, 1) and world.status.state is Wakefulness.ASLEEP
    world.restart()
    world.run(600, nothing)
    assert world.status.state is Wakefulness.ASLEEP
    world.run(5, Load(0.1, 0.1))
    world.run(START - 5, nothing)
    assert world.status.state is Wakefulness.WAKING
    world.run(50, nothing)
    assert world.status.state is Wakefulness.AWAKE


@pytest.mark.parametrize("trouble", ["cannot start", "is rolling"])
def test_sleep_hides_no_trouble(trouble):
    world = World(autoscaling={"idleSecondsToZero": 60})
    world.is_rolling = trouble == "is rolling"
    world.ready_at = world.ready_at if world.is_rolling else {role: [float("inf")] for role in Role}
    world.run(7200, Load(0, 0, 0))
    assert world.status.state is Wakefulness.AWAKE


def test_waking_ends_even_if_one_role_cannot_start():
    world = World(autoscaling={"idleSecondsToZero": 60})
    world.status, world.ready_at[P] = AutoscalingStatus(state="Waking"), [float("inf")]
    world.run(3 * START, Load(0.1, 0.1))
    assert world.status.state is Wakefulness.AWAKE


def test_a_router_that_does_not_answer_keeps_the_model_awake():
    world = World(autoscaling={"idleSecondsToZero": 60})
    world.router_answers = False
    world.run(600, Load(0, 0, 0))
    assert world.status.state is Wakefulness.AWAKE


def test_moved_work_is_summed_over_routers_once_a_minute_and_survives_a_restart_of_one():
    moved = LastMinute(0)
    assert (
        moved.update({"a": Demand(placed_requests=50, whole_on_decode=50), "b": Demand(placed_requests=900)}, 5) is None
    )
    later = Demand(placed_requests=250, whole_on_decode=100, on_stand_ins=20, late_requests=10, good_requests=190)
    measured, figures = moved.update({"a": later, "b": Demand()}, 60)
    assert figures.stand_in_percent == 10
    assert (figures.to_decode_percent, figures.to_prefill_percent, figures.late_percent) == (25, 0, 5)
    assert (measured.requests, measured.good_percent, measured.late_percent) == (200, 95, 5)


def test_the_requests_of_a_router_that_missed_a_reading_still_count():
    minute = LastMinute(0)
    minute.update({"a": Demand()}, 5), minute.update({"a": None}, 10)
    assert minute.update({"a": Demand(late_requests=21)}, 60)[0].late_percent == 100


def test_lowering_a_limit_is_announced():
    spec, engines = read_inference(resource(decode=AUTOSCALED)).spec, Engines({P: 1, D: 2}, {P: 1, D: 6}, 240)
    decision = Autoscaler(0).decide(spec, AutoscalingStatus(decode=6), engines, Readings({}, {P: [], D: []}), 5)
    assert decision.events == [("ScaledDown", "Scaled decode from 6 to 2: its limits have changed.")]


def test_the_start_time_ignores_a_pod_that_became_ready_again_days_later():
    def pod(ready_at):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": ready_at}
        return Pod.parse({"metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}, "status": {"conditions": [ready]}})

    assert start_seconds([pod("2026-01-01T00:05:00Z"), pod("2026-01-09T00:00:00Z"), pod("2026-01-08T00:00:00Z")]) == 300
    assert start_seconds([pod("2026-01-01T01:28:00Z")]) == 88 * 60


def test_a_start_takes_at_least_as_long_as_an_engine_has_been_loading():
    loading = {"name": "vllm", "state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}
    pods = [Pod.parse({"metadata": {}, "status": {"containerStatuses": [loading]}})]
    assert longest_load_seconds(pods, "2026-01-01T00:50:00Z") == 3000


def test_with_the_real_scheduler_and_load_meter_a_fleet_that_is_too_small_grows_and_settles():
    trace = arrivals([3] * 300, [TracedRequest(0, 2200, 20)], seed=1)
    scaled = serve_autoscaled(autoscaled_spec(Objectives(), 8), System(1, 1, Objectives()), trace, 45)
    assert [change.role for change in scaled.changes[:1]] == [P] and 2 <= scaled.changes[-1].after <= 3
    assert scaled.met > 0.8 and not scaled.failed


def test_prompts_that_are_too_short_to_split_are_decodes_load():
    trace = arrivals([25] * 60, [TracedRequest(0, 240, 20)], seed=1)
    spec = read_inference(resource(prefill=AUTOSCALED, decode=AUTOSCALED)).spec
    changes = serve_autoscaled(spec, System(1, 1, roles=Roles.FIXED), trace, 45).changes
    assert {change.role for change in changes} == {D}


@pytest.mark.parametrize(("roles", "engines"), [("Flexible", 4), ("Fixed", 2.5)])
def test_decode_is_sized_for_the_sessions_that_the_caches_must_hold(roles, engines):
    def report(role):
        load = LoadReport(sessions=Sessions(tokens=200_000))
        return Identity("id", role, Connector.KV_PUSH, "", 1, 1, kv_cache_tokens=100_000, load=load)

    spec = read_inference(resource(decode=AUTOSCALED, router={"roles": roles})).spec
    assert need_for_sessions(spec, Readings({}, {role: [report(role)] for role in Role})).engines == engines


def test_the_status_has_the_shares_of_tokens_that_were_reused_moved_and_computed_again():
    minute = LastMinute(0)
    minute.update({"a": Demand()}, 5)
    measured, _ = minute.update({"a": Demand(reused_tokens=70, moved_prefix_tokens=20, recomputed_tokens=10)}, 60)
    assert (measured.reused_percent, measured.moved_percent, measured.recomputed_percent) == (70, 20, 10)


@pytest.mark.parametrize(("least", "shown"), [(None, None), (0.03, 174)])
def test_an_engines_step_is_shown_only_once_many_have_been_timed(least, shown):
    """Its first may include a warm-up, and the status would name it as slow."""
    load = LoadReport(step_seconds=0.174, least_step_seconds=least)
    assert engine_status("p", [Identity("p.1", P, Connector.KV_PUSH, "", 1, 1, load=load)]).step_milliseconds == shown
