"""The views of an engine StatefulSet, of the routers' Deployment, and of an InferenceRole."""

from dataclasses import dataclass

from kvpush_common import labels
from kvpush_connector.contract import COMMIT
from kvpush_operator.api.autoscaling import MOST_REPLICAS
from kvpush_operator.api.base import LABEL_VALUE
from kvpush_operator.views.base import Condition, Object, View, small_number

FIRST_SAFE_TEMPLATE = 3  # a pairing key that the first release began has a StatefulSet of an earlier one


@dataclass(frozen=True)
class Pins:
    """What a resource keeps to, though its spec leaves it open. See `plan.pins`."""

    zone: str | None = None
    commit: str | None = None


NO_PINS = Pins()


class Ordinals(View, frozen=True):
    start: int = 0


class StatefulSetSpec(View, frozen=True):
    replicas: int
    ordinals: Ordinals = Ordinals()


class StatefulSet(Object, frozen=True):
    spec: StatefulSetSpec

    @property
    def connector_image(self) -> str | None:
        return self.annotation(labels.IMAGE_ANNOTATION, "[!-~]+") or None

    @property
    def engine_numbers(self) -> range:
        """The engines that it should have. One that a count set by hand has cut short is among them."""
        start, pods = self.spec.ordinals.start, self.shape.pods
        return range(start // pods, -(-(start + self.spec.replicas) // pods))[: 4 * MOST_REPLICAS]

    @property
    def template_version(self) -> int:
        return small_number(self.annotation(labels.TEMPLATE_VERSION_ANNOTATION)) or 1

    @property
    def has_unsafe_connector(self) -> bool:
        """Whether its connector is the first release's. See `plan.forced_roll`."""
        return self.template_version < FIRST_SAFE_TEMPLATE

    @property
    def pins(self) -> Pins:
        zone, commit = (
            self.annotation(labels.ZONE_ANNOTATION, LABEL_VALUE),
            self.annotation(labels.COMMIT_ANNOTATION, COMMIT),
        )
        return Pins(zone or None, commit or None)

    @property
    def has_served(self) -> bool:
        return labels.HAS_SERVED_ANNOTATION in self.metadata.annotations

    @property
    def failing_since(self) -> str | None:
        return None if self.has_served else self.noted_time(labels.FAILING_SINCE_ANNOTATION)

    @property
    def gave_way_at(self) -> str | None:
        return self.noted_time(labels.GAVE_WAY_ANNOTATION)


class ScalableSpec(View, frozen=True):
    replicas: int = 1


class Scalable(Object, frozen=True):
    """An object whose count others may set."""

    spec: ScalableSpec = ScalableSpec()


class InferenceRoleStatus(View, frozen=True):
    replicas: int = 0
    ready: int = 0
    selector: str = ""


class InferenceRole(Scalable, frozen=True):
    status: InferenceRoleStatus = InferenceRoleStatus()


class DeploymentStatus(View, frozen=True):
    observed_generation: int | None = None
    replicas: int = 0
    updated_replicas: int = 0
    ready_replicas: int = 0
    conditions: tuple[Condition, ...] = ()


class Deployment(Scalable, frozen=True):
    status: DeploymentStatus = DeploymentStatus()

    def is_rolled_out(self, replicas: int) -> bool:
        """Whether it has exactly that many pods, all of them current and ready."""
        status = self.status
        counts = {status.replicas, status.updated_replicas, status.ready_replicas}
        return counts == {replicas} and status.observed_generation == self.metadata.generation
