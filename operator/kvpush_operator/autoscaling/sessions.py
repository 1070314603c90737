"""Works out how many decode engines it takes to keep the live sessions cached.

A session that is evicted between two turns is computed again from its start. That costs far more than the load of its
turns, and shows as load only once it has happened.
"""

from statistics import fmean

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec
from kvpush_operator.autoscaling.needs import Need
from kvpush_operator.autoscaling.samples import Readings

FULLEST = 0.8  # of a cache. Shared prefixes and the requests of no session take the rest


def need_for_sessions(spec: Spec, readings: Readings) -> Need | None:
    """With flexible roles a session may live on any engine, so prefill's caches count too."""
    roles = list(Role) if spec.router.roles == "Flexible" else [Role.DECODE]
    tokens = sum(load.sessions.tokens for role in roles for _, load in readings.reports(role))
    caches = {role: [each.kv_cache_tokens or 0 for each, _ in readings.reports(role)] for role in roles}
    # An engine with a CPU tier holds more than it reports.
    if not (tokens and any(caches[Role.DECODE])) or any(spec.role(role).offload_bytes for role in roles):
        return None
    of_an_engine = spec.decode.parallelism.data * fmean(caches[Role.DECODE])
    engines = max(0.0, tokens / FULLEST - sum(caches.get(Role.PREFILL, ()))) / of_an_engine
    return Need(engines, f"live sessions hold {tokens:,} tokens, and one engine's cache takes {of_an_engine:,.0f}")
