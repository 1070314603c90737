"""The set-up and the verdict that all scenarios share."""

import json
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from kvpush_common.kinds import Manifest
from kvpush_lab import deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.cluster.lifecycle import Cluster
from kvpush_lab.progress import console, step

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {"==": operator.eq, "<=": operator.le, ">=": operator.ge}


@dataclass
class Verdict:
    figures: dict[str, object]
    targets: Mapping[str, tuple[str, float]] = field(default_factory=dict)

    @property
    def broken(self) -> list[str]:
        return [
            f"{name} is {self.figures[name]}, and should be {sign} {target:g}"
            for name, (sign, target) in self.targets.items()
            if self.figures[name] is None or not COMPARISONS[sign](self.figures[name], target)
        ]

    def announce(self) -> None:
        for promise in self.broken:
            console.print(f"Broken: {promise}")
        print(json.dumps(self.figures), flush=True)
        if self.broken:
            raise SystemExit(1)


@contextmanager
def lab_cluster() -> Iterator[Kubectl]:
    """Yields the running cluster, or else one made for this scenario, with the chart installed."""
    cluster = Cluster()
    with ExitStack() as stack:
        stack.enter_context(cluster.network() if cluster.hub_pid else cluster.running())
        with step("Install the Helm chart"):
            deploy.install_chart(cluster.kubectl, "--wait", "--timeout=120s")
            deploy.add_models_claim(cluster.kubectl)
        yield cluster.kubectl


@contextmanager
def deployed(kubectl: Kubectl, resource: Manifest) -> Iterator[str]:
    """Applies a resource, and yields its Service's URL once it serves."""
    name = resource["metadata"]["name"]
    try:
        with step("Start the engines and the routers"):
            kubectl.apply(resource)
            deploy.wait_until_settled(kubectl, name)
            deploy.wait_for_routers(kubectl, name)
        yield deploy.service_url(kubectl, name)
    finally:
        kubectl("delete", "di", name, "--ignore-not-found")
        kubectl("delete", "pods", "--selector", f"kvpush.io/instance={name}", "--grace-period=1", "--wait=false")
