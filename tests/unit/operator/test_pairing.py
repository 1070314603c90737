import csv
import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpush_common.plan import CONFIG_MAP_KEY, read_plan
from kvpush_connector.contract import PushKind, Role, Topology
from kvpush_lab.scenarios import fast_links
from kvpush_lab.scenarios.pairing_at_scale import ROUGH_FLEETS
from kvpush_lab.simulator.pairing import Network, Simulation, Tally
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.counters import Counters, Measurements, Pushes
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner
from kvpush_operator.pairing.weights import weigh

FIXED, PER_TOKEN = 0.01, 1e-4


class Fleet:
    """Engines p0, p1… and d0, d1…, whose every pair is measured once a second."""

    def __init__(self, prefills=2, decodes=2, policy=PairingPolicy.LATENCY, **fabric):
        sizes = {Role.PREFILL: prefills, Role.DECODE: decodes}
        self.endpoints = {f"{r[0]}{n}": Endpoint(f"{r[0]}{n}", r) for r, size in sizes.items() for n in range(size)}
        self.planner, self.policy, self.fabric = Planner(), policy, Fabric(**fabric)
        self.now, self.whys, self.writes = 0, [], 0

    def place(self, **layers):
        for name, where in layers.items():
            self.endpoints[name] = Endpoint(name, self.endpoints[name].role, topology=Topology(name, "a", None, where))

    def tick(self, measured=None):
        self.now += 1
        if update := self.planner.update(
            list(self.endpoints.values()), measured or Measurements(), self.policy, self.fabric, self.now
        ):
            self.writes += 1
            self.whys += [update.why] if update.why else []

    def run(self, seconds, slow=(), failing=(), tokens=None, times=5):
        """`slow` and `failing` hold names of engines, or of pairs such as p0d1."""
        self.tick()
        for _ in range(seconds):
            measured = Measurements()
            for pair in self.planner.plan.pairs():
                names = {*pair, "".join(pair)}
                if names & set(failing):
                    measured.failed[pair] += 1
                    continue
                measured.succeeded[pair] += 1
                for kind, size in ((PushKind.SMALL, 16), (PushKind.LARGE, (tokens or {}).get("".join(pair), 1000))):
                    took = (FIXED + PER_TOKEN * size) * (times if names & set(slow) else 1)
                    measured.pushes[pair, kind] = Pushes(1, took, size, size * 1e5)
            self.tick(measured)

    def show(self, field):
        return {"".join(pair): getattr(planned, field) for pair, planned in self.planner.plan.pairs().items()}

    def restart_operator(self):
        self.planner = Planner(read_plan({"data": self.planner.plan.to_config_map_data()}))


EVEN = {"p0d0": 0.5, "p0d1": 0.5, "p1d0": 0.5, "p1d1": 0.5}
CROSSED = {"p0d0": 0, "p0d1": 1, "p1d0": 1, "p1d1": 0}


def test_even_links_are_all_used_and_a_settled_plan_is_never_written_again():
    fleet = Fleet()
    fleet.run(20)
    writes = fleet.writes
    fleet.run(200)
    assert (fleet.show("weight"), fleet.planner.plan.version, fleet.writes) == (EVEN, 1, writes)
    assert fleet.show("fixed_seconds")["p0d0"] == pytest.approx(FIXED, rel=0.05)
    assert fleet.show("seconds_per_token")["p0d0"] == pytest.approx(PER_TOKEN, rel=0.05)


def test_a_slow_link_is_avoided_within_seconds_explained_once_and_taken_back():
    fleet = Fleet()
    fleet.run(40)
    fleet.run(3, slow=["p0d0"])
    assert fleet.show("weight") == CROSSED
    fleet.run(30, slow=["p0d0"])
    assert fleet.whys[1:] == ["Plan 2: p0 → d0 is slow (550 ms for 1000 tokens, usually 110 ms, weight 0.50 to 0.00)."]
    fleet.run(3)
    assert fleet.show("weight") == EVEN


def test_long_prompts_and_outliers_do_not_look_like_a_slow_link():
    fleet = Fleet()
    fleet.run(30, tokens={"p0d0": 30_000, "p1d1": 200})
    for _ in range(5):
        fleet.run(2, slow=["p0d1"])
        fleet.run(4)
    assert fleet.planner.plan.version == 1


def test_a_link_that_is_only_twice_as_slow_is_found_too_and_soon_taken_back():
    fleet = Fleet()
    fleet.run(30)
    fleet.run(4, slow=["p0d0"], times=2)
    assert fleet.show("weight") == CROSSED
    fleet.run(4)
    assert fleet.show("weight") == EVEN


def push_for(fleet, seconds, **milliseconds):
    """Only the named pairs carry pushes. Returns each set of pairs that the plan blamed meanwhile."""
    blamed = set()
    for _ in range(seconds):
        measured = Measurements()
        for name, took in milliseconds.items():
            measured.pushes[(name[:2], name[2:]), PushKind.LARGE] = Pushes(1, took / 1e3, 1000)
        fleet.tick(measured)
        blamed.add(frozenset(pair for pair, state in fleet.show("state").items() if state != "ok"))
    return blamed


def test_a_busy_spell_beside_a_slow_link_blames_no_engine_and_heals_no_link():
    """The spare pair's samples are from before the spell. And a link whose rate is limited gets no slower in it."""
    fleet = Fleet()
    fleet.run(30)
    fleet.run(5, slow=["p0d0"], times=7)
    assert push_for(fleet, 30, p0d0=770, p0d1=330, p1d0=330) == {frozenset({"p0d0"})}
    assert push_for(fleet, 30, p0d0=770, p0d1=110, p1d0=110) == {frozenset({"p0d0"})}
    push_for(fleet, 3, p0d0=200, p0d1=110, p1d0=110)
    assert fleet.show("weight") == EVEN


def replay(name):
    """Yields each second of a recording from `scenario slow-link --samples`, with the pairs that the plan blames."""
    fleet = Fleet()
    fleet.tick()
    rows = csv.DictReader((Path(__file__).parent / "pushes" / f"{name}.csv").read_text().splitlines())
    for (second, slowed), its_rows in itertools.groupby(rows, lambda row: (int(row["second"]), int(row["slowed"]))):
        measured = Measurements()
        for row in its_rows:
            pushes = Pushes(int(row["pushes"]), int(row["milliseconds"]) / 1e3, int(row["tokens"]))
            measured.pushes[(row["prefill"], row["decode"]), PushKind(row["kind"])] = pushes
        fleet.tick(measured)
        yield second, slowed, {pair for pair, state in fleet.show("state").items() if state != "ok"}


def test_recorded_bursts_of_other_work_blame_nobody_and_slower_probes_still_heal_a_link():
    """Twice, all pushes took eight times as long. And once healed, the link's probes took 1.5 times what users' did."""
    seconds = list(replay("bursts-of-other-work"))
    assert set().union(*(slow for _, _, slow in seconds)) == {"p0d0"}
    changes = [now[0] for before, now in itertools.pairwise(seconds) if before[2] != now[2]]
    faults = [now[0] for before, now in itertools.pairwise(seconds) if before[1] != now[1]]
    assert [change - fault for change, fault in zip(changes, faults, strict=False)] == [4, 17, 8]  # three samples each


def test_six_recorded_faults_on_a_busy_machine_are_each_found_once_and_healed_once():
    seconds = list(replay("half-of-the-cpu"))
    assert [slow for slow, _ in itertools.groupby(slow for _, _, slow in seconds)] == [set(), {"p0d0"}] * 6 + [set()]


def test_a_recorded_machine_with_no_cpu_left_raises_no_alarm():
    """Healthy pushes took as long as those on the slowed link, so there was nothing to gain by avoiding it."""
    assert not any(slow for _, _, slow in replay("saturated-cpu"))


def test_a_slow_engine_is_told_from_a_slow_link_and_keeps_its_share():
    fleet = Fleet(3, 3)
    fleet.run(20, slow=["d1"])
    assert fleet.planner.plan.slow_engines == {"d1": pytest.approx(5, rel=0.05)}
    assert set(fleet.show("slowdown").values()) == {1}
    assert set(fleet.show("weight").values()) == {0.333}


@pytest.mark.parametrize(("decodes", "first", "slow"), [(3, ["p1d1"], ["d0", "d1"]), (2, [], ["d0", "p0"])])
def test_slow_engines_are_found_even_when_they_have_most_of_the_pairs(decodes, first, slow):
    fleet = Fleet(2, decodes)
    fleet.run(40)
    fleet.run(5, slow=first)
    fleet.run(60, slow=slow)
    assert all((state == "slow") == any(name in pair for name in slow) for pair, state in fleet.show("state").items())


def test_a_failing_link_is_quarantined_but_never_the_last_path():
    fleet, lone = Fleet(), Fleet(1, 1)
    for each in (fleet, lone):
        each.run(3, failing=["p0d0"])
    assert (fleet.show("weight"), fleet.show("state")["p0d0"]) == (CROSSED, "quarantined")
    assert (lone.show("weight"), lone.show("state")) == ({"p0d0": 1}, {"p0d0": "failing"})
    assert (fleet.planner.plan.health.ok, fleet.planner.plan.health.reason) == (False, "PairsFailing")
    fleet.run(1)
    assert (fleet.show("weight"), fleet.planner.plan.health.ok) == (EVEN, True)


def test_a_failing_engine_is_named_and_gets_nothing():
    fleet = Fleet()
    fleet.run(3, failing=["d0"])
    assert fleet.show("weight") == {"p0d0": 0, "p0d1": 1, "p1d0": 0, "p1d1": 1}
    assert fleet.planner.plan.health.message.startswith("Every handoff fails with d0.")


@pytest.mark.parametrize(
    ("policy", "at_first", "once_measured"),
    [("Latency", CROSSED, EVEN), ("Topology", CROSSED, CROSSED), ("Uniform", EVEN, EVEN)],
)
def test_topology_is_only_the_first_guess(policy, at_first, once_measured):
    fleet = Fleet(policy=PairingPolicy(policy))
    fleet.place(p0=("core", "a"), d1=("core", "a"), p1=("core", "b"), d0=("core", "b"))
    fleet.tick()
    assert fleet.show("weight") == at_first
    fleet.run(10)
    assert fleet.show("weight") == once_measured


def test_sharing_a_node_earns_nothing():
    fleet = Fleet()
    for name, endpoint in fleet.endpoints.items():
        fleet.endpoints[name] = Endpoint(
            name, endpoint.role, topology=Topology(f"node{name[1]}", "a", None, ("core", "leaf"))
        )
    fleet.tick()
    assert fleet.show("weight") == EVEN


def test_only_equal_keys_in_one_zone_pair():
    fleet = Fleet(2, 3)
    fleet.endpoints["d1"] = Endpoint("d1", Role.DECODE, pairing_key="new")
    fleet.endpoints["d2"] = Endpoint("d2", Role.DECODE, topology=Topology(zone="elsewhere"))
    fleet.tick()
    assert fleet.show("weight") == {"p0d0": 1, "p1d0": 1}


def test_a_restarted_operator_carries_on_from_the_published_plan():
    fleet = Fleet(3, 3)
    faults = {"slow": ["p0d0"], "failing": ["p1d1"]}
    fleet.run(20, **faults)
    plan, writes = fleet.planner.plan, fleet.writes
    fleet.restart_operator()
    fleet.run(20, **faults)
    assert (fleet.planner.plan, fleet.writes) == (plan, writes)
    fleet.run(5)
    assert set(fleet.show("state").values()) == {"ok"}


def test_bandwidth_far_below_the_profiles_and_worn_peer_slots_are_reported():
    over_tcp, worn = Fleet(slowest_bytes_per_second=5e9), Fleet(uses_libfabric=True)
    over_tcp.run(3)
    worn.tick(Measurements(peer_slots={"p0": 230, "p1": 12}))
    assert (over_tcp.planner.plan.health.ok, over_tcp.planner.plan.health.reason) == (False, "BandwidthLow")
    assert worn.planner.plan.health.message.startswith("p0 met over 200 peers")


def test_a_link_that_heals_to_what_would_never_count_as_slow_is_used_again():
    fleet = Fleet()
    fleet.run(20)
    fleet.run(20, slow=["p0d0"], times=20)
    assert fleet.show("weight") == CROSSED
    fleet.run(30, slow=["p0d0"], times=1.5)
    assert fleet.show("weight") == EVEN


def test_a_fabric_fault_that_comes_with_a_change_of_plan_is_still_told():
    fleet = Fleet(uses_libfabric=True)
    update = fleet.planner.update(
        list(fleet.endpoints.values()), Measurements(peer_slots={"p0": 230}), fleet.policy, fleet.fabric, 0
    )
    assert update.why.startswith("Plan 1") and update.alarm.reason == "PeerSlotsLow"


def push_on_every_pair(fleet, kind, tokens, seconds, bytes_per_token=1e5):
    measured = Measurements()
    for pair in fleet.planner.plan.pairs():
        measured.pushes[pair, kind] = Pushes(1, seconds, tokens, tokens * bytes_per_token)
    fleet.tick(measured)
    return fleet.planner.plan.health.reason


@pytest.mark.parametrize(("small", "large", "reason"), [(0.2, 0.05, "BandwidthLow"), (0.005, 0.007, "Healthy")])
def test_only_a_plausible_fixed_cost_excuses_a_slow_push(small, large, reason):
    fleet = Fleet(slowest_bytes_per_second=9e9)
    fleet.tick()
    push_on_every_pair(fleet, PushKind.SMALL, 8, small)  # the warm-up, perhaps beside an engine that is starting
    assert {push_on_every_pair(fleet, PushKind.LARGE, 500, large) for _ in range(20)} == {reason}


@pytest.mark.parametrize(
    ("small", "large", "reason"),
    [
        (None, 0.002, "Healthy"),
        (0.0007, 0.002, "Healthy"),
        (0.0005, 0.005, "BandwidthLow"),
        (None, 0.012, "BandwidthLow"),
    ],
)
def test_probes_that_may_be_nearly_all_fixed_cost_say_nothing_of_the_bandwidth(small, large, reason):
    """Each probe is 3 MB, which takes 0.07 ms at 46 GB/s."""
    fleet = Fleet(slowest_bytes_per_second=5e9)
    fleet.tick()
    if small:
        push_on_every_pair(fleet, PushKind.SMALL, 8, small, 6e3)
    assert {push_on_every_pair(fleet, PushKind.LARGE, 512, large, 6e3) for _ in range(5)} == {reason}


def test_an_event_gives_times_below_a_millisecond():
    fleet = Fleet()
    fleet.tick()
    push_for(fleet, 100, p0d0=0.15, p0d1=0.15, p1d0=0.15, p1d1=0.15)
    push_for(fleet, 3, p0d0=0.45, p0d1=0.15, p1d0=0.15, p1d1=0.15)
    assert "(0.45 ms for 1000 tokens, usually 0.15 ms," in fleet.whys[-1]


def test_bandwidth_that_hovers_at_the_floor_is_one_event_until_it_really_recovers():
    fleet = Fleet(slowest_bytes_per_second=1e9)
    fleet.tick()
    for seconds in ([0.11] * 20 + [0.09] * 20) * 3 + [0.05] * 20:
        push_on_every_pair(fleet, PushKind.LARGE, 1000, seconds)
    assert ["fell below" in why for why in fleet.whys[1:]] == [True, False]


@pytest.mark.parametrize(("prefills", "decodes"), [(40, 40), (17, 30), (100, 64), (3, 250), (256, 1)])
def test_fan_out_is_bounded_with_spares_and_every_engine_keeps_its_share(prefills, decodes):
    fleet = Fleet(prefills, decodes)
    fleet.place(**{name: ("core", f"leaf{int(name[1:]) % 7}") for name in fleet.endpoints})
    fleet.tick()
    pairs = fleet.planner.plan.pairs()
    peers, load = Counter(name for pair in pairs for name in pair), Counter()
    for (_, decode), planned in pairs.items():
        load[decode] += planned.weight
    for name, endpoint in fleet.endpoints.items():
        own, others = (prefills, decodes) if endpoint.role is Role.PREFILL else (decodes, prefills)
        assert min(2, others) <= peers[name] <= max(16, 3 * others // own)
    assert all(share == pytest.approx(prefills / decodes, rel=0.1) for share in load.values())
    assert len(load) == decodes


def test_an_engine_that_joins_takes_no_ones_peers_away():
    fleet = Fleet(40, 40)
    fleet.tick()
    before = set(fleet.show("weight"))
    fleet.endpoints["d40"] = Endpoint("d40", Role.DECODE)
    fleet.tick()
    assert before < set(fleet.show("weight"))


@given(st.lists(st.sampled_from([1.0, 1.0, 1.3, 5.0]), min_size=16, max_size=16))
def test_the_weights_cost_no_more_than_the_best_matching(costs):
    cost = dict(zip(itertools.product("abcd", "wxyz"), costs, strict=True))
    weights = weigh(cost)
    best = min(sum(cost[pair] for pair in zip("abcd", order, strict=True)) for order in itertools.permutations("wxyz"))
    assert sum(weights[pair] * cost[pair] for pair in cost) == pytest.approx(best, rel=1e-3)
    for name in "abcdwxyz":
        assert sum(weight for pair, weight in weights.items() if name in pair) == pytest.approx(1, abs=1e-3)


def page(count, seconds, tokens):
    series = {"seconds_count": count, "seconds_sum": seconds, "tokens_total": tokens}
    return "".join(
        f'kvpush_push_{name}{{peer="d",kind="{kind}"}} {value}\n' for name, value in series.items() for kind in PushKind
    )


def test_the_loss_of_an_engine_is_not_counted_against_its_links():
    counters, outcomes = Counters(), ("decode_error", "decode_unreachable", "prefill_unreachable")
    for count in (0, 5):
        lines = (
            f'kvpush_router_handoffs_total{{prefill="p",decode="d",outcome="{each}"}} {count}\n' for each in outcomes
        )
        counters.read("router", "".join(lines), measured := Measurements())
    assert measured.failed == {("p", "d"): 5}


def test_counter_resets_missed_scrapes_and_first_contacts():
    counters, seen = Counters(), []
    for totals in ((1, 0.5, 100), (4, 2.0, 400), (4, 2.0, 400), (1, 3.0, 50)):
        counters.read("p", page(*totals), measured := Measurements())
        seen.append(measured.pushes.get((("p", "d"), PushKind.LARGE)))
        assert (("p", "d"), PushKind.FIRST) not in measured.pushes
    assert seen == [Pushes(1, 0.5, 100), Pushes(3, 1.5, 300), None, Pushes(1, 3.0, 50)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        '{"format": 2}',
        '{"engines": ["a"], "rows": {"0": {"1": [1]}}}',
        json.dumps({"rows": {"0": {"0": [-1]}}}),
    ],
)
def test_a_corrupt_plan_reads_as_none(text):
    assert read_plan({"data": {CONFIG_MAP_KEY: text}}) is None


# With seed 20, the first estimates of two slow engines are too low, and must be refined.
@pytest.mark.parametrize(("seed", "network"), list(zip((1, 20), ROUGH_FLEETS.values(), strict=True)))
@pytest.mark.long_simulation
def test_a_simulated_fleet_is_near_the_best_when_rough_and_still_when_even(seed, network):
    rough, even = Simulation(8, network, seed=seed), Simulation(8, Network(), seed=seed)
    rough.run(120)
    rough.tally = Tally()
    rough.run(600)
    even.run(300)
    assert sum(rough.tally.plans_vs_best) <= 1.05 * len(rough.tally.plans_vs_best)
    assert rough.tally.seconds <= 1.05 * rough.tally.best_seconds
    assert even.planner.plan.version <= 2


@pytest.mark.parametrize(("seed", "probe_seconds"), [(4, 0.001), (5, 0.001), (8, 0.00015)])
def test_a_simulated_fast_link_that_turns_slow_is_soon_avoided_under_hundreds_of_streams(seed, probe_seconds):
    network = Network(fixed_seconds=0.0001, seconds_per_token=(probe_seconds - 0.0001) / 512)
    figures = fast_links.simulate(fast_links.CASES["2"], seed, network)
    assert figures["seconds_to_avoid"] <= 5 and figures["seconds_to_replan"] < fast_links.SLOW_SECONDS
    assert figures["false_alarms"] == 0 and figures["load_imbalance"] <= 1.2
