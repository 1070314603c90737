"""kubectl and Helm, pointed at one of the lab's clusters and at no other."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvpush_lab.errors import LabError
from kvpush_lab.fetch.conda import BIN
from kvpush_lab.processes import Word, run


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
        return json.loads(self("get", kind, name, "--ignore-not-found", "-o", "json") or "null")

    def items(self, kind: str, selector: str = "") -> list[Any]:
        return list(json.loads(self("get", kind, "--selector", selector, "-o", "json"))["items"])

    def succeeds(self, *arguments: Word) -> bool:
        try:
            self(*arguments)
        except LabError:
            return False
        return True
