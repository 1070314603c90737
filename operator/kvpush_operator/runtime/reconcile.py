"""Reconciles one resource. Every event, restart and drift takes this same path.

1. **Observe** the resource, its children and pods, and what its routers can reach.
2. **Plan** what to do, with no I/O.
3. **Act** on that plan.
4. **Report**: write the status if it has changed, and post an Event for what is new in it.

The writes that one pass makes cause the events that start the next.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_operator.act.actor import Actor
from kvpush_operator.act.events import post_event
from kvpush_operator.act.internal_keys import InternalKeys
from kvpush_operator.act.refusals import explain_refusal
from kvpush_operator.api.resource import Inference, read_status
from kvpush_operator.api.status import Status
from kvpush_operator.manifests.built_pods import dotted
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.mistakes import find_mistakes
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.clock import timestamp
from kvpush_operator.observe.observer import Observer
from kvpush_operator.observe.schedulability import unschedulable_roles
from kvpush_operator.plan.counts import as_it_should_run
from kvpush_operator.plan.inputs import Desired, History
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.pins import choose_pins
from kvpush_operator.plan.planner import plan
from kvpush_operator.plan.problems import seconds_left
from kvpush_operator.plan.restart_history import RECENT_SECONDS, recent
from kvpush_operator.plan.status import StatusContext, build_status, changes_to_announce, invalid_status
from kvpush_operator.plan.trial import Trial

# Of the status. `load_round` writes the first three, and the plan the last. A report must leave them alone.
WRITTEN_ELSEWHERE = {"autoscaling", "moved_work", "measured", "revisions"}


@dataclass
class Reconciler:
    observer: Observer
    actor: Actor
    installation: Installation
    has_scales: bool  # false if the cluster has no InferenceRoles
    internal_keys: InternalKeys
    lease: str  # its namespace and name

    def __post_init__(self) -> None:
        self._kube, self._cache = self.actor.kube, self.observer.cache
        self._histories: defaultdict[Key, History] = defaultdict(History)
        self._mistakes: dict[Key, tuple[tuple[str | None, int], list[str]]] = {}  # with the uid and generation

    async def reconcile(self, key: Key) -> None:
        if (resource := self._cache.resource(key)) is None:
            self._forget(key)
            return
        generation = resource["metadata"]["generation"]
        context = StatusContext(read_status(resource), generation, timestamp(), self.installation.image, self.lease)
        observed = await self.observer.observe(key, resource)
        checked = self.observer.specs.check(key, resource)
        if (written := checked.valid) is None:
            reporting = self._report(resource, context, invalid_status(context, observed, checked.problem))
            acting = self._plan_and_act(key, resource, observed, None, context.now)
            for failure in filter(None, await asyncio.gather(reporting, acting, return_exceptions=True)):
                raise failure
            return
        inference = as_it_should_run(written, observed)
        try:
            try:
                desired = await self._desired(key, written, Trial(inference.spec, observed), context.previous)
            except Exception:
                await self._plan_and_act(key, resource, observed, None, context.now)  # which replaces lost pods
                raise
            await self._plan_and_act(key, resource, observed, desired, context.now)
        except Exception as error:
            if problem := explain_refusal(error):
                observed = await self.observer.observe(key, resource)
                await self._report(resource, context, build_status(context, inference, observed, problem))
            raise
        mistakes = self._mistakes_in(key, written, generation)
        status = build_status(context, inference, await self.observer.observe(key, resource), None, mistakes)
        await self._report(resource, context, status)
        if lately := recent(status.restarts, context.now):  # the status stops counting each after a while
            self.actor.reconcile_after(key, seconds_left(RECENT_SECONDS, lately[-1].at, context.now) + 1)

    async def _plan_and_act(
        self, key: Key, resource: Manifest, observed: Observed, desired: Desired | None, now: str
    ) -> None:
        inputs = await self.observer.inputs(key, observed, desired, now, self._histories[key])
        await self.actor.act(key, resource, plan(inputs), inputs.history)

    async def _desired(self, key: Key, written: Inference, trial: Trial, previous: Status) -> Desired:
        assert written.uid
        inference, observed = replace(written, spec=trial.spec), trial.observed
        pins = choose_pins(inference.spec, observed, previous)
        internal_key = await self.internal_keys.keep(key, written.uid, self._kube)
        unschedulable = await unschedulable_roles(self._kube, self.observer, inference, observed, pins)
        return Desired(written, trial, pins, self.installation, internal_key, unschedulable, self.has_scales)

    def _forget(self, key: Key) -> None:
        self.actor.applier.forget(key)
        self.observer.forget(key)
        self.internal_keys.forget(key)
        self._histories.pop(key, None)
        self._mistakes.pop(key, None)

    def _mistakes_in(self, key: Key, written: Inference, generation: int) -> list[str]:
        """Call it once the API server has accepted the pod templates."""
        version = written.uid, generation
        if key not in self._mistakes or self._mistakes[key][0] != version:
            self._mistakes[key] = version, []  # so that a spec which breaks these checks still gets its status
            self._mistakes[key] = version, [f"{dotted(path)}: {why}" for path, why in find_mistakes(written)]
        return self._mistakes[key][1]

    async def _report(self, resource: Manifest, context: StatusContext, status: Status) -> None:
        fields, before = (
            each.model_dump(mode="json", exclude_none=True, exclude=WRITTEN_ELSEWHERE)
            for each in (status, context.previous)
        )
        if fields == before:
            return
        manifest = {
            "apiVersion": kinds.INFERENCE.api_version,
            "kind": kinds.INFERENCE.name,
            "metadata": {field: resource["metadata"][field] for field in ("name", "namespace", "uid")},
            "status": fields,
        }
        self._cache.put(kinds.INFERENCE, await self._kube.apply(kinds.INFERENCE, manifest, "/status"))
        for event in changes_to_announce(context.previous, status, context.now):
            await post_event(self._kube, resource, event.reason, event.message, event.is_warning)
