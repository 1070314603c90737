"""Reads all that describes one resource, with the user's own rights. It notes what it cannot read, and goes on."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version

from kvpush_cli.diagnose.engine_logs import engine_log
from kvpush_cli.diagnose.redaction import OWN_CONTAINERS, without_quoted_error
from kvpush_cli.doctor.needs import Needs
from kvpush_cli.doctor.report import examine, to_json
from kvpush_cli.running import session_to
from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_common.plan import CONFIG_MAP_KEY, config_map_name
from kvpush_common.router_contract import REPORT_ROUTE
from kvpush_connector.contract import IDENTITY_ROUTE, Role
from kvpush_connector.load_report import LOAD_QUERY
from kvpush_operator.api.resource import InvalidResource, read_inference
from kvpush_operator.api.rules import ENGINE_CONTAINER
from kvpush_operator.engines import engines_of
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE, OPERATOR_LABELS
from kvpush_operator.manifests.meta import name_prefix
from kvpush_operator.views.pods import Pod

AT_ONCE = 8
LOG_LINES = {"tailLines": "20000", "limitBytes": str(16 * 2**20)}
CHILD_KINDS = (
    kinds.POD,
    kinds.STATEFUL_SET,
    kinds.DEPLOYMENT,
    kinds.SERVICE,
    kinds.DISRUPTION_BUDGET,
    kinds.NETWORK_POLICY,
    kinds.INFERENCE_ROLE,
)
ENGINE_PAGES = {
    "identity.json": f"{IDENTITY_ROUTE}?{LOAD_QUERY}",
    "version.json": "/version",
    "metrics.txt": "/metrics",
}
ROUTER_PAGES = {"account.json": REPORT_ROUTE, "metrics.txt": "/metrics"}


@dataclass
class Collection:
    """Its keys are the names of files."""

    objects: dict[str, object] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # with the reason


class Collector:
    def __init__(self, kube: Kube, resource: Manifest) -> None:
        self._kube, self._resource, self._turns = kube, resource, asyncio.Semaphore(AT_ONCE)
        self._namespace, self._name = resource["metadata"]["namespace"], resource["metadata"]["name"]
        self._found, self._children = Collection({"resource.yaml": resource}), dict[kinds.Kind, list[Manifest]]()

    async def collect(self) -> Collection:
        await asyncio.gather(*(self._try(kind.plural, partial(self._list, kind)) for kind in CHILD_KINDS))
        pods = [Pod.parse(each) for each in self._children.get(kinds.POD, ())]
        reads: dict[str, Callable[[], Awaitable[None]]] = {
            "events": self._events,
            "plan": self._plan,
            "versions": partial(self._versions, pods),
            "doctor": self._doctor,
            "operator": self._operator,
        }
        for pod in (pod for pod in pods if pod.spec.node_name):
            reads[f"node {pod.spec.node_name}"] = partial(self._node, pod.spec.node_name or "")
            for each in pod.all_statuses:
                for is_previous in (False, True)[: 1 + bool(each.restart_count)] if each.name in OWN_CONTAINERS else ():
                    file = f"pods/{pod.name}/{each.name}{'-previous' * is_previous}.log"
                    reads[file] = partial(self._log, file, pod, each.name, is_previous)
        servers = [(pod.name, pod, pod.http_port, ROUTER_PAGES) for pod in pods if pod.is_router and pod.url]
        by_name = {pod.name: pod for pod in pods}
        endpoints = (each for engine in engines_of(pods) for each in engine.endpoints if each.url)
        for name, pod, port, pages in (*servers, *((e.name, by_name[e.pod], e.port, ENGINE_PAGES) for e in endpoints)):
            reads[f"pods/{name}: its pages"] = partial(self._pages, name, pod, port, pages)
        await asyncio.gather(*(self._try(what, read) for what, read in reads.items()))
        return self._found

    async def _try(self, what: str, read: Callable[[], Awaitable[None]]) -> None:
        async with self._turns:
            try:
                await read()
            except (*TRANSIENT_ERRORS, OSError, InvalidResource) as error:
                self._found.missing[what] = str(error) or "no answer"

    async def _list(self, kind: kinds.Kind) -> None:
        found, _ = await self._kube.list(kind, self._namespace, labelSelector=f"{labels.INSTANCE}={self._name}")
        self._found.objects[f"{kind.plural}.yaml"] = self._children[kind] = found

    async def _events(self) -> None:
        """Takes those of pods that have gone too, which are known only by their names."""
        objects = (self._resource, *(each for found in self._children.values() for each in found))
        names = {each["metadata"]["name"] for each in objects}
        roles = (*Role, labels.ROUTER_ROLE, labels.PREFLIGHT_ROLE)
        stems = tuple(f"{name_prefix(self._name)}-{role}-" for role in roles)
        events, _ = await self._kube.list(kinds.EVENT, self._namespace)
        own = (
            each
            for each in events
            if (name := each["involvedObject"].get("name", "")) in names or name.startswith(stems)
        )
        self._found.objects["events.yaml"] = sorted(own, key=lambda each: each["metadata"]["creationTimestamp"])

    async def _plan(self) -> None:
        if found := await self._kube.get(kinds.CONFIG_MAP, self._namespace, config_map_name(self._name)):
            self._found.texts[CONFIG_MAP_KEY] = found.get("data", {}).get(CONFIG_MAP_KEY, "")

    async def _versions(self, pods: list[Pod]) -> None:
        statuses = (each for pod in pods for each in pod.all_statuses)
        self._found.objects["versions.yaml"] = {
            "kvpush": version("kvpush"),
            "kubernetes": (await self._kube.version())["gitVersion"],
            "images": sorted({each.image for each in statuses}),
        }

    async def _node(self, name: str) -> None:
        if node := await self._kube.get(kinds.NODE, None, name):
            node.get("status", {}).pop("images", None)  # which names other teams' workloads
            self._found.objects[f"nodes/{name}.yaml"] = node

    async def _doctor(self) -> None:
        reports = await examine(self._kube, [Needs(read_inference(self._resource, is_stored=True), self._namespace)])
        self._found.texts["doctor.json"] = to_json(reports)

    async def _operator(self) -> None:
        """Keeps only the lines that are about this resource, or about none."""
        home = self._resource.get("status", {}).get("operatorLease", DEFAULT_NAMESPACE).partition("/")[0]
        pods, _ = await self._kube.list(kinds.POD, home, labelSelector=labels.as_selector(OPERATOR_LABELS))
        self._found.objects["operator/pods.yaml"], own = pods, f'"{self._namespace}/{self._name}"'
        for pod in map(Pod.parse, pods):
            for is_previous in (False, True)[: 1 + any(each.restart_count for each in pod.status.container_statuses)]:
                log = await self._kube.log(home, pod.name, previous=str(is_previous).lower(), **LOG_LINES)
                lines = (line for line in log.splitlines() if own in line or '"resource"' not in line)
                self._found.texts[f"operator/{pod.name}{'-previous' * is_previous}.log"] = "\n".join(
                    map(without_quoted_error, lines)
                )

    async def _log(self, file: str, pod: Pod, container: str, is_previous: bool) -> None:
        which = {"container": container, "previous": str(is_previous).lower()}
        log = await self._kube.log(self._namespace, pod.name, **which, **LOG_LINES)
        self._found.texts[file] = engine_log(log) if container == ENGINE_CONTAINER else log

    async def _pages(self, name: str, pod: Pod, port: int, pages: dict[str, str]) -> None:
        async with session_to(self._kube, self._namespace, pod.name, port) as session:
            for file, path in pages.items():
                async with session.get(path) as response:
                    self._found.texts[f"pods/{name}/{file}"] = await response.text(errors="replace")
