"""kubectl and Helm, pointed at one of the lab's clusters and at no other."""

import json
import os
import ssl
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode

from kvpush_common import kinds
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.conda import BIN
from kvpush_lab.processes import Word, run

# The kinds that tests and scenarios poll. They are read in this process, because each kubectl costs 0.1 s of CPU.
POLLED = {
    "pods": kinds.POD,
    "statefulsets": kinds.STATEFUL_SET,
    "events": kinds.EVENT,
    "configmap": kinds.CONFIG_MAP,
    "di": kinds.INFERENCE,
}


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: Path
    namespace: str = "default"

    def __call__(self, *arguments: Word, stdin: str | None = None) -> str:
        return run(BIN / "kubectl", "--namespace", self.namespace, *arguments, env=self.environment(), stdin=stdin)

    def helm(self, *arguments: Word) -> str:
        return run(BIN / "helm", "--namespace", self.namespace, *arguments, env=self.environment())

    def environment(self) -> dict[str, str]:
        return {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.kubeconfig.parent), "PATH": f"{BIN}:{os.defpath}"}

    def within(self, namespace: str) -> "Kubectl":
        return replace(self, namespace=namespace)

    def apply(self, *manifests: dict[str, Any]) -> str:
        return self("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}))

    def patch(self, kind: str, name: str, patch: object, *flags: str) -> None:
        self("patch", kind, name, "--type=merge", "--patch", json.dumps(patch), *flags)

    def get(self, kind: str, name: str) -> Any:
        """Returns the object, or None if there is none."""
        if kind in POLLED:
            return self._read(POLLED[kind].path(self.namespace, name))
        return json.loads(self("get", kind, name, "--ignore-not-found", "-o", "json") or "null")

    def items(self, kind: str, selector: str = "") -> list[Any]:
        if kind in POLLED:
            return list(
                self._read(f"{POLLED[kind].path(self.namespace)}?{urlencode({'labelSelector': selector})}")["items"]
            )
        return list(json.loads(self("get", kind, "--selector", selector, "-o", "json"))["items"])

    def succeeds(self, *arguments: Word) -> bool:
        try:
            self(*arguments)
        except LabError:
            return False
        return True

    def status_of(self, method: str, path: str, body: object = None) -> int:
        """Sends one request from this process, with no kubectl to start. A PATCH is a merge patch."""
        try:
            with self._open(path, method, None if body is None else json.dumps(body).encode()) as response:
                return int(response.status)
        except HTTPError as error:
            return error.code

    def _open(self, path: str, method: str = "GET", body: bytes | None = None) -> Any:
        config = json.loads(self.kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        tls.load_cert_chain(user["client-certificate"], user["client-key"])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        return opener.open(urllib.request.Request(cluster["server"] + path, body, headers, method=method), timeout=60)

    def _read(self, path: str) -> Any:
        try:
            with self._open(path) as response:
                return json.load(response)
        except OSError as error:
            if isinstance(error, HTTPError) and error.code == 404:
                return None
            raise LabError(f"reading {path} failed: {error}") from error
