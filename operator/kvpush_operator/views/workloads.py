"""The views of an engine StatefulSet, of the routers' Deployment, and of an InferenceRole."""

from kvpush_common import labels
from kvpush_operator.views.base import Condition, Object, View


class Ordinals(View, frozen=True):
    start: int = 0


class StatefulSetSpec(View, frozen=True):
    replicas: int
    ordinals: Ordinals = Ordinals()


class StatefulSet(Object, frozen=True):
    spec: StatefulSetSpec

    @property
    def connector_image(self) -> str | None:
        return self.metadata.annotations.get(labels.IMAGE_ANNOTATION)

    @property
    def is_wide(self) -> bool:
        return labels.SHAPE_ANNOTATION in self.metadata.annotations

    @property
    def engine_numbers(self) -> range:
        """The engines that it should have. One that a count set by hand has cut short is among them."""
        start, pods = self.spec.ordinals.start, self.shape.pods
        return range(start // pods, -(-(start + self.spec.replicas) // pods))

    @property
    def template_version(self) -> int:
        version = self.metadata.annotations.get(labels.TEMPLATE_VERSION_ANNOTATION, "")
        return int(version) if version.isdecimal() else 1

    @property
    def has_served(self) -> bool:
        return labels.HAS_SERVED_ANNOTATION in self.metadata.annotations

    @property
    def failing_since(self) -> str | None:
        return None if self.has_served else self.metadata.annotations.get(labels.FAILING_SINCE_ANNOTATION)

    @property
    def gave_way_at(self) -> str | None:
        return self.metadata.annotations.get(labels.GAVE_WAY_ANNOTATION)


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
