"""Reads a running resource and its pods, for the commands that measure it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from kvpush_cli.exits import CommandError, NoSuchResource
from kvpush_cli.port_forward import forwarded
from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.engines import Engine, engines_of
from kvpush_operator.views.pods import Pod

CALL_SECONDS = 20


@dataclass(frozen=True)
class Running:
    stored: Manifest
    inference: Inference
    pods: list[Pod]

    @property
    def namespace(self) -> str:
        return str(self.stored["metadata"]["namespace"])

    @property
    def engines(self) -> list[Engine]:
        """Those that are ready."""
        return [each for each in engines_of(pod for pod in self.pods if pod.is_ready) if each.is_whole]


async def read_running(kube: Kube, name: str, given_namespace: str | None) -> Running:
    namespace = given_namespace or kube.namespace
    stored, (pods, _) = await asyncio.gather(
        kube.get(kinds.INFERENCE, namespace, name),
        kube.list(kinds.POD, namespace, labelSelector=f"{labels.INSTANCE}={name}"),
    )
    if stored is None:
        raise NoSuchResource(name, namespace)
    try:
        return Running(stored, read_inference(stored, is_stored=True), list(map(Pod.parse, pods)))
    except InvalidResource as error:
        raise CommandError(f"{name} is not valid: {error}") from error


@asynccontextmanager
async def session_to(kube: Kube, namespace: str, pod: str, port: int) -> AsyncIterator[aiohttp.ClientSession]:
    """Its calls take a path alone."""
    timeout = aiohttp.ClientTimeout(total=CALL_SECONDS)
    async with (
        forwarded(kube, namespace, pod, port) as connector,
        aiohttp.ClientSession("http://pod", connector=connector, timeout=timeout) as session,
    ):
        yield session
