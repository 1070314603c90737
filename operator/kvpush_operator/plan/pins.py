"""Decides what a resource keeps to where its spec leaves that open: its zone, and its model's commit.

With no `placement`, each new pairing key would be free to start in another zone, which may have no room for all of it.
With a `model.revision` that is a branch, or none, each new pod would load whatever is newest, and could not pair.

Both are noted on the StatefulSets, whose new pods follow them, and a new revision takes them over. The status has a
copy, which outlasts the StatefulSets.
"""

from collections import Counter

from kvpush_connector.contract import Role
from kvpush_operator.api.profiles import ZONE_ID_LABEL, ZONE_LABEL
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import Status
from kvpush_operator.plan.observed import Observed
from kvpush_operator.revisions import pairing_key
from kvpush_operator.views.workloads import Pins


def choose_pins(spec: Spec, observed: Observed, previous: Status) -> Pins:
    return Pins(None if _names_a_zone(spec) else _zone(spec, observed, previous), _commit(spec, observed, previous))


def _names_a_zone(spec: Spec) -> bool:
    pods = (part.pod_template.spec.explicit() for part in (spec.engine, spec.prefill, spec.decode))
    rules = str([(pod.get("nodeSelector"), pod.get("affinity")) for pod in pods])
    return bool(spec.placement.explicit()) or ZONE_LABEL in rules or ZONE_ID_LABEL in rules


def _zone(spec: Spec, observed: Observed, previous: Status) -> str | None:
    key, zones = pairing_key(spec), sorted({engine.zone for engine in observed.engines if engine.zone})
    fits = _must_or_does_fit_one_zone(spec, observed)
    if previous.has_served and fits and len(zones) == 1 and observed.serving_engines:
        return zones[0]  # whatever is noted, since pods of an earlier template do not follow that
    own_first = sorted(observed.stateful_sets, key=lambda each: (each.pairing_key != key, each.name))
    if noted := next((each.pins.zone for each in own_first if each.pins.zone), None):
        return noted
    if not (previous.has_served and fits):
        return None  # it has yet to show that it fits where its first pod landed

    def how_well_it_serves(zone: str) -> tuple[int, int]:
        roles = [engine.role for engine in observed.serving_engines if engine.zone == zone]
        return len(set(roles)), len(roles)

    remembered = previous.zone if previous.zone and "," not in previous.zone else None
    return max(zones, key=how_well_it_serves, default=remembered)


def _must_or_does_fit_one_zone(spec: Spec, observed: Observed) -> bool:
    """Engines with no EFA only prefer one zone. Those that are missing now may have needed another."""
    zones = [engine.zone for engine in observed.engines if engine.zone]
    are_all_in_one = len(set(zones)) <= 1 and len(zones) >= sum(map(spec.desired, Role))
    return are_all_in_one or any(spec.profile_of(role).efas for role in Role)


def _commit(spec: Spec, observed: Observed, previous: Status) -> str | None:
    key, known = pairing_key(spec), previous.model
    if noted := next(
        (it.pins.commit for it in observed.stateful_sets if it.pairing_key == key and it.pins.commit), None
    ):
        return noted
    if known and (known.uri, known.revision) == (spec.model.uri, spec.model.revision):
        return known.commit
    loaded = Counter(identity.commit for _, identity in observed.identified(key) if identity.commit)
    return loaded.most_common(1)[0][0] if loaded and spec.model.scheme == "hf" else None
