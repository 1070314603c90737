"""Keeps the latest revisions, each with the parts of the spec that shape its engines, so that it can be run again.

They are in the status, which only the operator may write. Whoever could write them could have it start any pod.
"""

import json
from collections.abc import Sequence

from kvpush_connector.contract import Role
from kvpush_operator.api.rollout import Check, Revision
from kvpush_operator.api.rules import flags_in
from kvpush_operator.api.spec import Spec
from kvpush_operator.plan.findings import ADAPTER_FAILED
from kvpush_operator.plan.observed import Observed
from kvpush_operator.revisions import digest, revision

SHAPING = {"model", "engine", "prefill", "decode", "hardware", "placement", "kv_transfer"}
MOST_KEPT, MOST_CHARACTERS = 10, 100_000
FIRST_RECORDED_TEMPLATE = 4  # the operators that made earlier ones kept no revisions


def with_latest(spec: Spec, observed: Observed) -> list[Revision]:
    """Returns the revisions, oldest first. The last is the spec's, and has no time if it has yet to be stored."""
    stored, hashes = list(observed.revisions), {str(role): revision(spec, role) for role in Role}
    own = next((each for each in stored if all(each.of(role) == hashes[role] for role in Role)), None)
    if own and own is stored[-1] and (not own.failure or own.failure.edit == edit_of(spec, own.failure.reason)):
        return stored
    number = stored[-1].number + 1 if stored else 1
    latest = Revision.model_validate(hashes | {"number": number, "spec": stored_form(spec)})
    older = [each for each in observed.stateful_sets if each.template_version < FIRST_RECORDED_TEMPLATE]
    has_served = sum(each.has_served for each in older if each.revision == hashes[each.role]) == len(Role)
    if (has_served and not own) or (older and not stored):  # an older operator began it
        latest = latest.model_copy(update={"passed": list(Check), "is_good": has_served, "is_complete": has_served})
    elif own and last_good([own]) and (own is last_good(stored) or _still_runs(own, stored[-1], observed)):
        latest = own.model_copy(update={"number": number, "created_at": None, "failure": None})
    elif own and last_good([own]):  # the revisions that came after it are no measure of it
        latest = latest.model_copy(update={"passed": [Check.ANSWERS, Check.CANARY]})
    return [*(each for each in stored if each is not own), latest]


def _still_runs(earlier: Revision, later: Revision, observed: Observed) -> bool:
    """Whether it has engines that the later one has yet to replace. A revert must not put those in doubt."""
    return any(it.replicas and it.revision == earlier.of(it.role) != later.of(it.role) for it in observed.engine_sets)


def last_good(revisions: Sequence[Revision]) -> Revision | None:
    """One whose handoff has failed still counts, since it serves unsplit."""
    good = (each for each in reversed(revisions) if each.is_good)
    return next((each for each in good if not each.failure or each.failure.check is Check.HANDOFF), None)


def trimmed(revisions: Sequence[Revision]) -> list[Revision]:
    kept, needed = list(revisions), (revisions[-1], last_good(revisions[:-1]))
    for each in (each for each in revisions if each not in needed):
        if len(kept) > MOST_KEPT or sum(len(it.spec) for it in kept) > MOST_CHARACTERS:
            kept.remove(each)
    return kept


def stored_form(spec: Spec) -> str:
    parts = spec.model_dump(mode="json", exclude_defaults=True, include=SHAPING)
    return json.dumps(parts, sort_keys=True, separators=(",", ":"))


def spec_of(stored: Revision) -> Spec:
    return Spec.model_validate_json(stored.spec)


def edit_of(spec: Spec, reason: str) -> str:
    """Scaling in an incident must not bring back the revision that caused it.

    So counts and pauses are left out, and so are the adapters, unless it has failed for one of those.
    """
    model = spec.model.explicit() if reason == ADAPTER_FAILED else spec.model.explicit("adapters")
    parts = (part.explicit("replicas", "autoscaling") for part in (spec.prefill, spec.decode, spec.router))
    rest = spec.explicit("model", "prefill", "decode", "router", "autoscaling", "rollout", "suspend")
    return digest(rest, model, spec.rollout.explicit("paused"), *parts)


def has_same_model(one: Spec, other: Spec) -> bool:
    return (one.model.uri, one.model.revision) == (other.model.uri, other.model.revision)


def restored(spec: Spec, earlier: Revision) -> Spec:
    """Returns the spec with that revision's engines. Its counts and its adapters stay, where they still suit those."""
    old = spec_of(earlier)
    parts = {name: getattr(old, name) for name in SHAPING}
    if has_same_model(old, spec) and flags_in(old.engine.args, "--enable-lora"):
        parts["model"] = old.model.model_copy(update={"adapters": spec.model.adapters})
    for role in Role:
        now, then = spec.role(role), old.role(role)
        replicas = now.replicas if now.gpus == then.gpus or now.replicas == 0 else then.replicas
        parts[role] = then.model_copy(update={"replicas": replicas, "autoscaling": now.autoscaling})
    return spec.model_copy(update=parts)
