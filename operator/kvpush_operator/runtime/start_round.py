"""Asks the pods that are starting how far they have got, and the engines that serve which adapters they have."""

from dataclasses import replace

from kvpush_common.kinds import Manifest
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.observer import Observer
from kvpush_operator.plan.progress import MOST_STARTING, rounded


async def follow_starts(observer: Observer, key: Key, resource: Manifest) -> int:
    """A pod that misses one round keeps its last answer, so that the status does not flicker."""
    starting = sorted((pod for pod in observer.cache.pods(key) if pod.is_starting), key=lambda pod: pod.name)
    pods = [pod for pod in starting if pod.has_file_server][:MOST_STARTING]
    engines = observer.last_seen(key, resource).serving_engines if resource["spec"]["model"].get("adapters") else []
    endpoints = [endpoint for engine in engines for endpoint in engine.endpoints]
    starts, identities = await observer.poller.starts(key, pods), await observer.poller.loads(key, endpoints)
    before, uids, names = observer.findings(key), {pod.uid for pod in pods}, {each.name for each in endpoints}
    starts = {uid: rounded(start) for uid, start in {**before.starts, **starts}.items() if uid in uids}
    adapters = {name: each for name, each in before.adapters.items() if name in names}
    adapters |= {name: identity.adapters for name, identity in identities.items()}
    observer.learn(key, replace(before, starts=starts, adapters=adapters))
    return len(pods) + len(endpoints)
