"""Rolls the engines whose connector is the first release's, which gives wrong tokens with a sliding window.

An upgrade otherwise restarts nothing. This acts as a `restartToken` of the operator's own, so it is an ordinary rollout
to a new pairing key. The token needs no storage: it applies for as long as StatefulSets of either key exist.
"""

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec
from kvpush_operator.plan.observed import Observed
from kvpush_operator.revisions import pairing_key


def with_forced_roll(spec: Spec, observed: Observed) -> Spec:
    token = f"{spec.engine.restart_token or ''}+connector"
    rolled = spec.model_copy(update={"engine": spec.engine.model_copy(update={"restart_token": token})})
    old_key, new_key = pairing_key(spec), pairing_key(rolled)
    is_unsafe = any(each.pairing_key == old_key and each.has_unsafe_connector for each in observed.stateful_sets)
    has_begun = any(each.pairing_key == new_key for each in observed.stateful_sets)
    if not (has_begun or (is_unsafe and not spec.has_one_role)):  # with no handoffs there are no wrong tokens
        return spec
    if is_unsafe and spec.router.fallback_policy == "Fail" and any(spec.desired(role) == 1 for role in Role):
        # Nobody has asked for this rollout, so it waits for spare GPUs where it would otherwise be an outage.
        return rolled.model_copy(
            update={"rollout": spec.rollout.model_copy(update={"max_surge": 1, "max_unavailable": 0})}
        )
    return rolled
