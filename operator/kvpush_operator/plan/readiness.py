"""Decides whether a resource is Ready: whether a client's request would be served now.

The routers' own reports decide. Where there are none, as when a NetworkPolicy hides the routers, the pods do.
"""

from collections.abc import Collection

from kvpush_common import labels
from kvpush_common.text import plain_text
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.status import Wakefulness
from kvpush_operator.plan.engine_sets import EngineSet, has_pair
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import Problem
from kvpush_operator.plan.standing import Standing

STOPPED_ON_PURPOSE = ("Suspended", "ScaledToZero", Wakefulness.ASLEEP, Wakefulness.WAKING)


def readiness(
    inference: Inference,
    observed: Observed,
    counts: str,
    has_served: bool,
    pairing_fault: Problem | None,
    unverified: Collection[EngineSet],
) -> Standing:
    """`counts` is a sentence that gives the ready engines of each role. `unverified` engines have no pairs."""
    spec, look = inference.spec, look_at_pods(inference)
    wanted = {role for role in Role if spec.desired(role)}
    if spec.suspend:
        return Standing(False, "Suspended", "Set spec.suspend to false to resume.")
    wakefulness = observed.wakefulness(spec)
    if wakefulness is Wakefulness.WAKING:
        return Standing(False, wakefulness, f"Requests wait while the engines start. {counts} {look}")
    if wakefulness is Wakefulness.ASLEEP and spec.router.replicas:
        if not observed.serving_routers:
            return _without_routers(observed, counts, look)
        return Standing(True, wakefulness, "It has had no request lately, and has no engines. The next starts them.")
    if not wanted or not spec.router.replicas:
        return Standing(False, "ScaledToZero", "Serving needs a router and at least one engine.")
    serving = [each for each in observed.engine_sets if any(each.ready)]
    is_paired = has_pair((each for each in serving if each not in unverified), observed.conflict)
    # One role alone keeps a resource Ready, but cannot make it Ready: whoever waits for that expects a working pair.
    may_serve_alone = has_served and spec.router.fallback_policy == "Local"
    is_pairing_broken = (
        pairing_fault and wanted == set(Role) and (pairing_fault.reason == "NoWorkingPair" or not is_paired)
    )
    if pairing_fault and is_pairing_broken and not (serving and may_serve_alone):
        return Standing(False, pairing_fault.reason, pairing_fault.message)
    if spec.router.fallback_policy == "Fail" and serving and not is_paired and (has_served or wanted != set(Role)):
        return Standing(False, "NoPair", f"No pair is ready, and router.fallbackPolicy is Fail. {counts} {look}")
    complete = is_paired if wanted == set(Role) else any(each.role in wanted for each in serving)
    if not complete and not (serving and may_serve_alone):
        if has_pair(serving, observed.conflict):
            return Standing(False, "Verifying", f"The first pair's answers are being checked. {counts}")
        return Standing(False, "WaitingForEngines", f"{counts} {look}")
    if not observed.serving_routers or refusal_of_all_routers(observed):
        return _without_routers(observed, counts, look)
    if not complete or is_pairing_broken:
        return Standing(True, "ServingUnsplit", f"Engines serve alone, with no pair. {counts}")
    return Standing(True, "Serving", counts)


def _without_routers(observed: Observed, counts: str, look: str) -> Standing:
    """The routers' own reason comes first, because with a probe on /ready it is also why their pods are not ready."""
    if refusal := refusal_of_all_routers(observed):
        return Standing(False, "RoutersRefuse", f"Every router answers 503: {refusal} {counts}")
    return Standing(False, "WaitingForRouter", f"No router is ready. {look}")


def refusal_of_all_routers(observed: Observed) -> str | None:
    """Returns one router's refusal, if every router that has given a report refuses."""
    refusals = list(observed.reachability.refusals.values())
    return plain_text(refusals[0]) if refusals and refusals[0] and all(refusals) else None


def refusing_router(observed: Observed) -> Problem | None:
    """Finds a router that cannot serve while others can, and so fails its share of the requests."""
    for name, refusal in sorted(observed.reachability.refusals.items()):
        if refusal:
            advice = "Look at its log, and at its node's path to the engines."
            return Problem("RouterRefuses", f"Router {name} answers 503: {plain_text(refusal)} {advice}")
    return None


def look_at_pods(inference: Inference) -> str:
    return f"See: kubectl get pods -n {inference.namespace} -l {labels.INSTANCE}={inference.name}"
