"""Carries out one resource's plan."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, KubeError, pause_after
from kvpush_common.logs import describe_error
from kvpush_operator.act.applier import Applier
from kvpush_operator.act.events import post_event
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.cancellation import raise_if_cancelled
from kvpush_operator.observe.clock import timestamp
from kvpush_operator.plan import actions
from kvpush_operator.plan.actions import Action, Steps
from kvpush_operator.plan.inputs import History

log = logging.getLogger(__name__)

RETRY_SECONDS = 2


@dataclass
class Actor:
    kube: Kube
    cache: Cache
    applier: Applier
    reconcile_after: Callable[[Key, float], None]

    async def act(self, key: Key, resource: Manifest, plan: Iterable[Steps], history: History) -> None:
        """A failure ends only its own steps. If those were for the spec, it is raised once all others have run."""
        failure: Exception | None = None
        for steps in plan:
            for action in steps.actions:
                try:
                    await self._do(key, resource, action, history)
                except Exception as error:
                    raise_if_cancelled()
                    if steps.is_for_spec and not _has_gone(action, error):
                        failure = error
                    elif not _has_gone(action, error):
                        about = {"resource": "/".join(key), "error": describe_error(error)}
                        log.warning("a write to a pod failed", extra=about)
                        self.reconcile_after(key, pause_after(error, RETRY_SECONDS))
                    break
        if failure:
            raise failure

    async def _do(self, key: Key, resource: Manifest, action: Action, history: History) -> None:
        match action:
            case actions.Apply(manifest):
                await self.applier.apply(key, manifest)
            case actions.CreatePod(manifest):
                self.cache.put(kinds.POD, await self.kube.create(kinds.POD, manifest))
            case actions.Patch(kind, live, changes, subresource):
                patch = changes | {"metadata": changes.get("metadata", {}) | {"uid": live.uid}}
                self.cache.put(kind, await self.kube.merge_patch(kind, key.namespace, live.name, patch, subresource))
            case actions.Delete(kind, child):
                await self.applier.delete(key, kind, child)
            case actions.DeletePod(pod, force):
                await self.kube.delete(kinds.POD, key.namespace, pod.name, pod.uid, force)
                present = {each.uid for each in self.cache.pods(key)}
                history.deleted = {uid: was for uid, was in history.deleted.items() if uid in present} | {
                    pod.uid: force
                }
            case actions.EvictOne(candidates):
                history.evicted, history.eviction_tried_at = None, timestamp()
                for engine, event in candidates:
                    if await self.kube.evict(key.namespace, engine.pods[0].name, engine.pods[0].uid):
                        history.evicted = engine
                        await self._do(key, resource, event, history)
                        break
            case actions.PostEvent(reason, message, is_warning):
                await post_event(self.kube, resource, reason, message, is_warning)
            case actions.ForgetEviction():
                history.evicted = history.eviction_tried_at = None
            case actions.RememberCounts(counts):
                history.counts = counts
            case actions.ReconcileAfter(seconds):
                self.reconcile_after(key, seconds)


def _has_gone(action: Action, error: Exception) -> bool:
    """Whether the object, or the CRD of InferenceRoles, has just been deleted. That starts another pass by itself."""
    if not isinstance(error, KubeError):
        return False
    if isinstance(action, actions.Patch):
        return error.status == 404 or "metadata.uid" in str(error)  # the second is for a successor with its name
    is_scale = isinstance(action, actions.Apply) and action.manifest["kind"] == kinds.INFERENCE_ROLE.name
    return is_scale and error.status == 404
