"""Lifts the scheduling gates of engines that have several pods, and breaks their deadlocks. See `planning.placing`.

One loop serves all resources, since they compete for the same nodes. It is apart from the reconcile, so that a lost pod
is replaced even while an edit is invalid or refused.
"""

import asyncio
import logging
import time
from typing import NoReturn

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_operator.api.profiles import NETWORK_LAYER_LABELS, ZONE_LABEL
from kvpush_operator.engines import Engine, EngineKey, engines_of
from kvpush_operator.planning import placing
from kvpush_operator.planning.placing import Release, Turn
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.cancellation import raise_if_cancelled
from kvpush_operator.runtime.events import post_event, timestamp
from kvpush_operator.runtime.nodes import Nodes

log = logging.getLogger(__name__)

PERIOD_SECONDS = 0.5
LAYER_WEIGHTS = (100, 30, 10, 3)  # the nearest first


class PlacingLoop:
    def __init__(self, kube: Kube, cache: Cache) -> None:
        self._kube, self._cache, self._nodes = kube, cache, Nodes(kube)
        self._turn: Turn | None = None
        self._turn_began: dict[EngineKey, float] = {}

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._round()
            except TRANSIENT_ERRORS as error:
                raise_if_cancelled()
                log.warning("placing engines failed", extra={"error": repr(error)})
            await asyncio.sleep(PERIOD_SECONDS)

    async def _round(self) -> None:
        pods = [pod for key in self._cache.resources() for pod in self._cache.pods(key)]
        engines = engines_of(pods) if any(pod.shape.pods > 1 for pod in pods) else []
        waiting = [engine for engine in engines if not engine.is_placed]
        read = await self._nodes.read({pod.spec.node_name for e in waiting for pod in e.pods if pod.spec.node_name})
        nodes, now = {name: node for name, node in read.items() if node}, time.monotonic()

        self._turn_began = {key: at for key, at in self._turn_began.items() if now < at + placing.SECONDS_BETWEEN_TURNS}
        if self._turn and self._is_over(self._turn, waiting, now):
            self._turn = None
        if not self._turn and (turn := placing.next_turn(engines, nodes, self._turn_began, timestamp())):
            self._turn, self._turn_began[turn.engine.key] = turn, now
            for engine in turn.to_delete:
                await self._delete(engine)
            return  # the next round sees those pods as terminating
        for engine in waiting:
            for release in () if self._turn and self._turn.holds_back(engine) else placing.releases(engine, nodes):
                await self._release(engine, release)

    def _is_over(self, turn: Turn, waiting: list[Engine], now: float) -> bool:
        if all(engine.key != turn.engine.key for engine in waiting):
            self._turn_began.pop(turn.engine.key, None)  # it worked, so there is no need to rest
            return True
        return now > self._turn_began.get(turn.engine.key, 0) + placing.TURN_SECONDS

    async def _delete(self, engine: Engine) -> None:
        first = engine.pods[0]
        for pod in (pod for pod in engine.pods if not pod.is_gated):
            await self._kube.delete(kinds.POD, pod.metadata.namespace, pod.name, pod.uid)
        resource = self._cache.resource(Key(first.metadata.namespace, first.label(labels.INSTANCE)))
        if resource and any(pod.spec.node_name for pod in engine.pods):
            message = f"Engine {engine.name} had only some of its nodes, and gave them to another that they complete."
            await post_event(self._kube, resource, "GaveUpNodes", message, is_warning=False)

    async def _release(self, engine: Engine, release: Release) -> None:
        """One pod's failure, as when a policy refuses the patch, must not keep the others gated."""
        pod = release.pod
        added = {labels.ENGINE: engine.name, **({} if pod.name == engine.name else {labels.FOLLOWS: "true"})}
        patch = {"metadata": {"uid": pod.uid, "labels": added}, "spec": _released_spec(release)}
        try:
            self._cache.put(kinds.POD, await self._kube.merge_patch(kinds.POD, pod.metadata.namespace, pod.name, patch))
        except TRANSIENT_ERRORS as error:
            raise_if_cancelled()
            log.warning("lifting a scheduling gate failed", extra={"pod": pod.name, "error": repr(error)})


def _released_spec(release: Release) -> Manifest:
    """Kubernetes lets a pod's node selection be narrowed for as long as it is gated."""
    own, near = release.pod.spec, release.near
    spec: Manifest = {"schedulingGates": [{"name": g.name} for g in own.scheduling_gates if g.name != labels.GATE]}
    if near and near.zone and ZONE_LABEL not in own.node_selector:
        spec["nodeSelector"] = {ZONE_LABEL: near.zone}
    if near and near.network_layers:
        nearest_first = reversed(list(zip(NETWORK_LAYER_LABELS, near.network_layers, strict=False)))
        terms = [
            {
                "weight": weight,
                "preference": {"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]},
            }
            for weight, (label, value) in zip(LAYER_WEIGHTS, nearest_first, strict=False)
        ]
        preferred = [*own.affinity.node_affinity.preferred_during_scheduling_ignored_during_execution, *terms]
        spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    return spec
