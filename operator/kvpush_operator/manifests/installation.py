"""The settings that children take from how kvpush was installed, and not from their resource."""

from dataclasses import dataclass

from kvpush_common.kinds import Manifest
from kvpush_operator.api.spec import Spec

OPERATOR_LABELS = {"app.kubernetes.io/name": "kvpush"}  # the chart puts them on the operator's pods
DEFAULT_NAMESPACE = "kvpush-system"


@dataclass(frozen=True)
class Installation:
    image: str
    namespace: str = DEFAULT_NAMESPACE  # the operator's own
    pull_secrets: tuple[str, ...] = ()

    def pull_secrets_for(self, spec: Spec) -> list[Manifest]:
        names = [*(secret.name for secret in spec.engine.image_pull_secrets), *self.pull_secrets]
        return [{"name": name} for name in dict.fromkeys(names)]
