"""A small Kubernetes client for plain dicts. The official client does the login, token refresh and transport."""

import asyncio
import logging
import math
import os
import random
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import urlencode

import aiohttp
import msgspec
import yaml
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from kvpush_common.deep_json import decode_object
from kvpush_common.kinds import POD, Kind, Manifest
from kvpush_common.text import plain_text

log = logging.getLogger(__name__)

FIELD_MANAGER = "kvpush"
JSON = "application/json"
REQUEST_SECONDS = 30
WATCH_SECONDS = 240
LONGEST_RETRY_AFTER_SECONDS = 300
PAGE_SIZE = 100  # a pod takes some 80 KiB once it is decoded
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubeError(OSError):
    def __init__(self, status: int, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


TRANSIENT_ERRORS = (KubeError, aiohttp.ClientError, TimeoutError)
WATCH_ERRORS = (*TRANSIENT_ERRORS, msgspec.DecodeError)


def pause_after(error: BaseException, usual_seconds: float) -> float:
    """How long to wait before a retry. An API server that is overloaded says so in Retry-After."""
    return max(usual_seconds, error.retry_after if isinstance(error, KubeError) else 0)


class Page(NamedTuple):
    items: list[Manifest]
    version: str  # the same for every page of one list


@asynccontextmanager
async def connect() -> AsyncIterator["Kube"]:
    configuration = Configuration()
    # Python 3.13 refuses a CA with no key identifier, which some EKS clusters have. All other checks stay on.
    configuration.disable_strict_ssl_verification = True
    namespace = await _log_in(configuration)
    async with ApiClient(configuration) as client:
        yield Kube(client, namespace)


async def _log_in(configuration: Any) -> str:
    """Logs in, and returns the default namespace.

    In a pod it uses the ServiceAccount. Elsewhere, or if KUBECONFIG is set, it uses the kubeconfig.
    """
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(client_configuration=configuration)
            return await asyncio.to_thread(OWN_NAMESPACE.read_text)
        # The library reads this variable only once, when it is imported.
        kubeconfig = os.environ.get("KUBECONFIG") or None
        with _raising_logged_errors():
            loader = await config.load_kube_config(kubeconfig, client_configuration=configuration)
        return str(loader.current_context["context"].get("namespace", "default"))
    except config.ConfigException as error:
        raise KubeError(401, f"cannot log in to Kubernetes: {error}") from error
    except (yaml.YAMLError, TypeError) as error:  # the library raises the second for a file that is not a mapping
        raise KubeError(401, f"cannot log in to Kubernetes: the kubeconfig is malformed: {error}") from error


@contextmanager
def _raising_logged_errors() -> Iterator[None]:
    """The library only logs the failure of a credential plugin, and then goes on with no credentials."""
    library_log, records = logging.getLogger(config.kube_config.__name__), BufferingHandler(capacity=100)
    records.setLevel(logging.ERROR)
    library_log.addHandler(records)
    try:
        yield
    finally:
        library_log.removeHandler(records)
    if records.buffer:
        raise config.ConfigException(
            f"the kubeconfig's exec plugin failed: {plain_text(records.buffer[0].getMessage())}"
        )


class Kube:
    def __init__(self, client: Any, namespace: str, seconds_to_write: Callable[[], float] = lambda: math.inf) -> None:
        self.namespace = namespace  # the one to use when none is given
        self._client, self._seconds_to_write = client, seconds_to_write
        self.configuration = client.configuration

    def fenced(self, seconds_to_write: Callable[[], float]) -> "Kube":
        """Returns a client on the same connection, whose every write must end within the time that is left."""
        return Kube(self._client, self.namespace, seconds_to_write)

    async def log_in_again(self) -> None:
        """Reloads the credentials. The official client rereads a pod's token each minute, but never a kubeconfig's."""
        await _log_in(self.configuration)

    async def version(self) -> Manifest:
        return await self._call("GET", "/version")

    async def authorization(self) -> str | None:
        header: str | None = await self.configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        return header

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Manifest | None:
        try:
            return await self._call("GET", kind.path(namespace, name))
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: Kind, namespace: str | None, **selectors: str) -> tuple[list[Manifest], str]:
        """Returns the objects, and the resource version that they are current at."""
        pages = [page async for page in self.pages(kind, namespace, **selectors)]
        return [item for page in pages for item in page.items], pages[-1].version

    async def pages(self, kind: Kind, namespace: str | None, **selectors: str) -> AsyncIterator[Page]:
        """Lists a page at a time, for a caller that need not hold them all. There is at least one."""
        query = {**selectors, "limit": str(PAGE_SIZE)}
        while True:
            page = await self._call("GET", kind.path(namespace), query)
            items = [item | {"apiVersion": kind.api_version, "kind": kind.name} for item in page["items"]]
            yield Page(items, page["metadata"]["resourceVersion"])
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def apply(self, kind: Kind, manifest: Manifest, subresource: str = "") -> Manifest:
        """Server-side apply: fields that others own, and that we do not set, are left alone."""
        path = kind.path(manifest["metadata"]["namespace"], manifest["metadata"]["name"]) + subresource
        query = {"fieldManager": FIELD_MANAGER, "force": "true"}
        return await self._call("PATCH", path, query, manifest, "application/apply-patch+yaml")

    async def create(self, kind: Kind, manifest: Manifest) -> Manifest:
        return await self._call("POST", kind.path(manifest["metadata"].get("namespace")), body=manifest)

    async def merge_patch(
        self, kind: Kind, namespace: str, name: str, patch: Manifest, subresource: str = ""
    ) -> Manifest:
        path, query = kind.path(namespace, name) + subresource, {"fieldManager": FIELD_MANAGER}
        return await self._call("PATCH", path, query, patch, "application/merge-patch+json")

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str, force: bool = False) -> None:
        """Deletes the object with that uid, never a later one of the same name. It may be gone already.

        With `force`, a pod is removed without waiting for its kubelet to say that it has stopped.
        """
        options: Manifest = {"preconditions": {"uid": uid}}
        options["propagationPolicy"] = "Background"  # or a Job would leave its pods
        options |= {"gracePeriodSeconds": 0} if force else {}
        try:
            await self._call("DELETE", kind.path(namespace, name), body=options)
        except KubeError as error:
            if error.status not in (404, 409):
                raise

    async def evict(self, namespace: str, name: str, uid: str) -> bool:
        """Evicts the pod with that uid, as a node drain does. Returns false if it is refused, or has gone."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        body = eviction | {"deleteOptions": {"preconditions": {"uid": uid}}}
        try:
            await self._call("POST", f"{POD.path(namespace, name)}/eviction", body=body)
        except KubeError as error:
            if error.status not in (404, 409, 429):
                raise
            return False
        return True

    async def follow(
        self, kind: Kind, namespace: str | None, on_change: Callable[[dict[str, Manifest]], None], **selectors: str
    ) -> NoReturn:
        """Calls back with all matching objects, by name, after each change. It outlasts any API outage."""
        failures = 0
        while True:
            pause = 0.0
            try:
                items, version = await self.list(kind, namespace, **selectors)
                objects = {item["metadata"]["name"]: item for item in items}
                on_change(objects)
                async for event in self.watch(kind, namespace, version, WATCH_SECONDS, **selectors):
                    if event["type"] == "DELETED":
                        objects.pop(event["object"]["metadata"]["name"], None)
                    else:
                        objects[event["object"]["metadata"]["name"]] = event["object"]
                    on_change(objects)
                failures = 0
            except WATCH_ERRORS as error:
                log.warning("watching %s failed: %r", kind.plural, error)
                failures, pause = min(failures + 1, 6), pause_after(error, 0)
            await asyncio.sleep(pause + 0.1 * 2**failures * random.uniform(0.5, 1))

    async def log(self, namespace: str, pod: str, **query: str) -> str:
        path = f"{POD.path(namespace, pod)}/log"
        async with asyncio.timeout(REQUEST_SECONDS), await self._open("GET", path, query) as response:
            return (await response.read()).decode(errors="replace")

    async def open_websocket(self, path: str, query: dict[str, str], protocol: str) -> aiohttp.ClientWebSocketResponse:
        """Opens a WebSocket to the API server. Call it after some other request, which makes the client's session."""
        headers = {"User-Agent": FIELD_MANAGER}
        if authorization := await self.authorization():
            headers["Authorization"] = authorization
        session: aiohttp.ClientSession = self._client.rest_client.pool_manager
        return await session.ws_connect(
            f"{self.configuration.host}{path}?{urlencode(query)}",
            protocols=[protocol],
            headers=headers,
            proxy=self.configuration.proxy,
            server_hostname=self.configuration.tls_server_name,
        )

    async def watch(
        self, kind: Kind, namespace: str | None, version: str, seconds: int, **options: str
    ) -> AsyncIterator[dict[str, Any]]:
        """Yields the events after that version. The server ends it after `seconds`, or else we do a little later."""
        query = {**options, "watch": "true", "resourceVersion": version, "timeoutSeconds": str(seconds)}
        async with await self._open_logged_in("GET", kind.path(namespace), query, None, JSON, seconds + 5) as response:
            line = bytearray()
            async for piece in response.content.iter_any():  # aiohttp's own lines are too short for the largest objects
                *ends, rest = piece.split(b"\n")
                for end in ends:
                    event, line = decode_object(bytes(line + end)), bytearray()
                    if event["type"] == "ERROR":
                        raise KubeError(event["object"].get("code", 500), event["object"].get("message", ""))
                    yield event
                line += rest

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Manifest | None = None,
        content_type: str = JSON,
    ) -> Manifest:
        seconds = REQUEST_SECONDS if method == "GET" else min(REQUEST_SECONDS, self._seconds_to_write())
        if seconds <= 0:
            raise KubeError(503, "this operator is no longer the leader")  # a 409 would pass for "already deleted"
        # Not aiohttp's own total timeout, which swallows a cancellation that comes at the same moment.
        async with asyncio.timeout(seconds):
            async with await self._open_logged_in(method, path, query, body, content_type) as response:
                answer = await response.read()
        try:
            return decode_object(answer)
        except msgspec.DecodeError as error:
            raise KubeError(502, f"{self.configuration.host} did not answer as an API server: {error}") from error

    async def _open_logged_in(self, *request: Any) -> aiohttp.ClientResponse:
        try:
            return await self._open(*request)
        except KubeError as error:
            if error.status != 401:
                raise
        await self.log_in_again()
        return await self._open(*request)

    async def _open(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Manifest | None = None,
        content_type: str = JSON,
        silence_seconds: int = REQUEST_SECONDS,
    ) -> aiohttp.ClientResponse:
        headers = {"Accept": JSON, "Content-Type": content_type, "User-Agent": FIELD_MANAGER}
        if authorization := await self.authorization():
            headers["Authorization"] = authorization
        url = f"{self.configuration.host}{path}?{urlencode(query or {})}"
        timeout = aiohttp.ClientTimeout(connect=REQUEST_SECONDS, sock_read=silence_seconds)
        reply = await self._client.rest_client.request(method, url, headers, body, _request_timeout=timeout)
        response: aiohttp.ClientResponse = reply.response
        if response.ok:
            return response
        async with response:
            text = await response.text()
        try:
            message = msgspec.json.decode(text)["message"]
        except (msgspec.DecodeError, KeyError, TypeError):
            message = text or f"the API server answered {response.status}"
        wait = response.headers.get("Retry-After", "")[:9]
        raise KubeError(
            response.status, message, min(int(wait), LONGEST_RETRY_AFTER_SECONDS) if wait.isdecimal() else 0
        )
