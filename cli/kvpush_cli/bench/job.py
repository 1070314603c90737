"""The Job that sends the load. Its pod is a router's, with another command, so it runs wherever a router may.

Kubernetes removes it a little after its agent has ended, so even a command that is killed leaves nothing behind.
"""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator

from kvpush_capacity.errors import CapacityError
from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, KubeError
from kvpush_common.text import plain_text
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rules import ROUTER_CONTAINER
from kvpush_operator.manifests import meta

KEPT_SECONDS = 15  # after its end, so that the command can still read why
LONGEST_SECONDS = 2 * 24 * 3600  # for a pod that never starts, or that a sidecar keeps running
START_SECONDS, STOP_SECONDS, POLL_SECONDS = 300, 30, 0.5
NEVER_READY = {"conditionType": "kvpush.io/serves-clients"}  # so that no Service which selects its labels lists it
FOR_ROUTERS_ALONE = ("topologySpreadConstraints", "initContainers")
HOPELESS = ("ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")


def router_container(template: Manifest) -> Manifest:
    return dict(next(each for each in template["spec"]["containers"] if each["name"] == ROUTER_CONTAINER))


def build_job(inference: Inference, router_template: Manifest, processes: int) -> Manifest:
    template, selector = copy.deepcopy(router_template), meta.selector(inference, labels.BENCH_ROLE)
    router = router_container(template)
    container: Manifest = {
        name: router[name] for name in ("image", "imagePullPolicy", "envFrom", "securityContext") if name in router
    }
    container |= {
        "name": labels.BENCH_ROLE,
        "command": ["kvpush", "bench-agent"],
        "volumeMounts": [*router.get("volumeMounts", ()), {"name": "kvpush-bench", "mountPath": "/kvpush/bench"}],
        "env": [*router.get("env", ()), {"name": "TMPDIR", "value": "/kvpush/bench"}],
        "resources": {
            "requests": {"cpu": f"{500 * processes}m", "memory": f"{256 * processes}Mi"},
            "limits": {"memory": f"{1 + processes}Gi"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if "cpu" in router.get("resources", {}).get("limits", {}):  # a ResourceQuota may demand one
        container["resources"]["limits"]["cpu"] = str(1 + processes)
    pod = {name: value for name, value in template["spec"].items() if name not in FOR_ROUTERS_ALONE}
    pod |= {
        "containers": [container],
        "volumes": [*pod.get("volumes", ()), {"name": "kvpush-bench", "emptyDir": {}}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 2,
        "readinessGates": [NEVER_READY],
    }
    annotations = template["metadata"].get("annotations", {}) | {"karpenter.sh/do-not-disrupt": "true"}
    annotations.pop(labels.METRICS_TOKEN_ANNOTATION, None)
    about = {"labels": template["metadata"]["labels"] | selector, "annotations": annotations}
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": LONGEST_SECONDS,
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "template": {"metadata": about, "spec": pod},
    }
    return meta.child(kinds.JOB, inference, meta.child_name(inference, labels.BENCH_ROLE), selector, spec=spec)


@contextlib.asynccontextmanager
async def created(kube: Kube, job: Manifest) -> AsyncIterator["Job"]:
    """Its name is fixed, so a resource has one benchmark at a time."""
    name, creation = job["metadata"]["name"], asyncio.ensure_future(kube.create(kinds.JOB, job))
    try:
        try:
            stored = await asyncio.shield(creation)  # Ctrl-C must not lose a Job that is being made
        except KubeError as error:
            if error.status == 409:
                raise CapacityError(
                    f"another benchmark is running, or ended in the last minute. To stop it: kubectl delete job {name}"
                    f" -n {job['metadata']['namespace']}"
                ) from None
            raise
        yield Job(kube, stored)
    finally:
        with contextlib.suppress(*TRANSIENT_ERRORS):  # it then ends by itself
            await Job(kube, await creation).delete()


class Job:
    def __init__(self, kube: Kube, stored: Manifest) -> None:
        self._kube, self._namespace = kube, stored["metadata"]["namespace"]
        self._name, self._uid = stored["metadata"]["name"], stored["metadata"]["uid"]

    async def running_pod(self) -> str:
        """Waits for it, and returns its name."""
        why = ""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while True:
                    pod = await self._pod()
                    if pod and pod["status"].get("phase") == "Running":
                        return str(pod["metadata"]["name"])
                    why, is_final = _trouble(pod) if pod else await self._why_no_pod()
                    if is_final:
                        break
                    await asyncio.sleep(POLL_SECONDS)
        raise CapacityError(f"the pod that sends the load did not start: {why}")

    async def why_it_ended(self) -> str | None:
        why, is_final = _trouble(pod) if (pod := await self._pod()) else ("It was deleted.", True)
        return why if is_final else None

    async def delete(self) -> None:
        await self._kube.delete(kinds.JOB, self._namespace, self._name, self._uid)
        async with asyncio.timeout(STOP_SECONDS):
            while await self._pod():  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)

    async def _pod(self) -> Manifest | None:
        selector = f"batch.kubernetes.io/controller-uid={self._uid}"
        return next(iter((await self._kube.list(kinds.POD, self._namespace, labelSelector=selector))[0]), None)

    async def _why_no_pod(self) -> tuple[str, bool]:
        """A quota or an admission rule may refuse it."""
        selector = f"involvedObject.uid={self._uid},reason=FailedCreate"
        events, _ = await self._kube.list(kinds.EVENT, self._namespace, fieldSelector=selector)
        return (plain_text(events[-1]["message"]), True) if events else ("Its Job has made no pod.", False)


def _trouble(pod: Manifest) -> tuple[str, bool]:
    """Also says whether waiting is of no use."""
    status = pod["status"]
    state: Manifest = next((each["state"] for each in status.get("containerStatuses", ())), {})
    if ended := state.get("terminated"):
        if "No such command" in ended.get("message", ""):
            return "The routers' image is older than this command. Upgrade the operator.", True
        return plain_text(
            f"It ended with status {ended['exitCode']} ({ended.get('reason')}). {ended.get('message', '')[-400:]}"
        ), True
    if waiting := state.get("waiting"):
        return plain_text(f"{waiting.get('reason')} {waiting.get('message', '')}"), waiting.get("reason") in HOPELESS
    messages = (each.get("message") for each in (status, *status.get("conditions", ())))
    return plain_text(next(filter(None, messages), "It is pending")), status.get("phase") == "Failed"
