"""Puts a plan into words: how healthy it is, and why it differs from the last."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kvpush_common.plan import (
    BROKEN_STATES,
    PLAUSIBLE_FIXED_SECONDS,
    Health,
    PairState,
    Plan,
    PlannedPair,
    in_milliseconds,
)
from kvpush_common.text import MOST_NAMED, first_few
from kvpush_connector.pair_rules import PEER_SLOTS, WORN_PEER_SLOTS
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.pool import Pair

FABRIC_FAULTS = ("BandwidthLow", "PeerSlotsLow")
TO_RECOVER = 1.5  # times the bandwidth floor, so that noise around the floor causes no Events
TO_SHOW_BANDWIDTH = 3  # times its fixed cost, that a push must spend on its bytes


@dataclass(frozen=True)
class Fabric:
    """What the hardware profile promises."""

    slowest_bytes_per_second: float = 0.0  # for each rank
    uses_libfabric: bool = False
    avoids_efa: bool = False  # the spec itself chooses another libfabric provider, so a slow link is no surprise


def judge(plan: Plan, endpoints: Mapping[str, Endpoint], fabric: Fabric, peer_slots: Mapping[str, int]) -> Health:
    """Returns the plan's health, which is its worst finding. `plan.health` must still be the previous verdict."""
    pairs = plan.pairs()
    if not pairs:
        return Health(None, "NoPairs", "No ready prefill engine shares a pairing key and a zone with a decode engine.")
    if broken := [pair for pair, planned in pairs.items() if planned.state in BROKEN_STATES]:
        all_pairs, its_broken = (Counter(name for pair in each for name in pair) for each in (pairs, broken))
        engines = [name for name, count in its_broken.items() if 2 <= count == all_pairs[name]]
        advice = "Check the engines' logs, and that their security group allows all traffic to and from itself."
        if engines and len(broken) < len(pairs):
            return Health(False, "EngineFailing", f"Every handoff fails with {_some(engines)}. {advice}")
        return Health(False, "PairsFailing", f"Handoffs fail on {_some(map(_arrow, broken))}. {advice}")
    if slow := _below_the_fabric(plan, endpoints, fabric):
        floor = _bandwidth(fabric.slowest_bytes_per_second)
        message = f"Pushes of {_some(slow)} fell below {floor} for each GPU, a tenth of what the profile should give."
        misaligned = "A pod's EFAs may be far from its GPUs: run `kvpush doctor`, and see the troubleshooting page."
        advice = misaligned if fabric.uses_libfabric else "KV is probably going over TCP: remove kvTransfer.backend."
        advice = "That is expected, since FI_PROVIDER is not efa." if fabric.avoids_efa else advice
        return Health(False, "BandwidthLow", f"{message} {advice}")
    if fabric.uses_libfabric and (worn := [name for name, used in peer_slots.items() if used >= WORN_PEER_SLOTS]):
        message = f"{_some(worn)} met over {WORN_PEER_SLOTS} peers, of about {PEER_SLOTS} that NIXL allows on EFA."
        return Health(False, "PeerSlotsLow", f"{message} kvpush restarts them in turn, if that frees slots.")
    if all(planned.seconds_per_token is None for planned in pairs.values()):
        return Health()
    if slow := [*plan.slow_engines, *(_arrow(pair) for pair, planned in pairs.items() if planned.slowdown > 1)]:
        is_avoided = plan.policy == PairingPolicy.LATENCY
        fate = "avoided as far as fair shares allow" if is_avoided else f"not avoided under the policy {plan.policy}"
        return Health(True, "SlowPairs", f"Slow, and {fate}: {_some(slow)}.")
    return Health(True, "Healthy", "No pair fails or is slow.")


def explain(old: Plan, new: Plan) -> str:
    """Says why the new plan differs from the old, for an Event."""
    before, after = old.pairs(), new.pairs()
    reasons = [f"the policy is now {new.policy}"] if old.version and new.policy != old.policy else []
    for verb, names in (("joined", set(new.engines) - set(old.engines)), ("left", set(old.engines) - set(new.engines))):
        reasons += [f"{_some(names)} {verb}"] if names else []
    for name in sorted(new.slow_engines.keys() - old.slow_engines.keys()):
        reasons.append(f"{name} is {new.slow_engines[name]:.1f} times as slow as usual with all its peers")
    reasons += [
        f"{name} is no longer slow" for name in old.slow_engines.keys() - new.slow_engines.keys() if name in new.engines
    ]
    engines = old.slow_engines.keys() ^ new.slow_engines.keys()
    changed = [p for p in after if p in before and before[p].state != after[p].state and engines.isdisjoint(p)]
    reasons += [_describe(pair, before[pair], after[pair], new) for pair in changed[:MOST_NAMED]]
    reasons += [f"{len(changed) - MOST_NAMED} more pairs changed"] if len(changed) > MOST_NAMED else []
    if new.layer_steps != old.layer_steps and any(new.layer_steps.values()):
        steps = ", ".join(f"{step:+.0%}" for pool in new.layer_steps.values() for _, step in sorted(pool.items()))
        reasons.append(f"each further network layer measures {steps}")
    return "; ".join(reasons) or "the measured costs have changed"


def _describe(pair: Pair, before: PlannedPair, after: PlannedPair, plan: Plan) -> str:
    figures = [f"weight {before.weight:.2f} to {after.weight:.2f}"]
    if after.state not in BROKEN_STATES and after.seconds_per_token:
        seconds = after.seconds(plan.typical_tokens)
        usual = (plan.seconds_per_token or 0) * plan.typical_tokens
        tokens = f"{plan.typical_tokens:.0f} tokens"
        figures.insert(0, f"{in_milliseconds(seconds)} for {tokens}, usually {in_milliseconds(usual)}")
    state = "healthy again" if after.state is PairState.OK else after.state
    return f"{_arrow(pair)} is {state} ({', '.join(figures)})"


def _below_the_fabric(plan: Plan, endpoints: Mapping[str, Endpoint], fabric: Fabric) -> list[str]:
    best: dict[str, float] = {}
    margin = TO_RECOVER if plan.health.reason == "BandwidthLow" else 1
    for pair, planned in plan.pairs().items():
        if rate := plan.bytes_per_second(planned):
            rate = rate if _shows_bandwidth(planned, plan.typical_tokens * margin) else math.inf
            rate /= min(endpoints[name].ranks * endpoints[name].stages for name in pair)
            best |= {name: max(rate, best.get(name, 0)) for name in pair}
    return [name for name, rate in best.items() if rate < fabric.slowest_bytes_per_second * margin]


def _shows_bandwidth(planned: PlannedPair, tokens: float) -> bool:
    """Whether a push of that size takes too long for its fixed cost to explain, even if that is estimated badly.

    On a fast link, a probe of a small KV is nearly all fixed cost. What is left of its time is noise, and no bandwidth.
    """
    fixed, transfer = planned.fixed_seconds or 0, (planned.seconds_per_token or 0) * tokens
    return fixed + transfer > PLAUSIBLE_FIXED_SECONDS or 0 < TO_SHOW_BANDWIDTH * fixed < transfer


def _arrow(pair: Pair) -> str:
    return " → ".join(pair)


def _bandwidth(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.1f} GB/s"


def _some(names: Iterable[str]) -> str:
    return first_few(sorted(names))
