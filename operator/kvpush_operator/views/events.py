"""The view of a Kubernetes Event."""

from kvpush_operator.views.base import Object, View


class InvolvedObject(View, frozen=True):
    name: str = ""
    uid: str = ""


class Event(Object, frozen=True):
    involved_object: InvolvedObject = InvolvedObject()
    message: str = ""
    last_timestamp: str | None = None

    @property
    def seen_at(self) -> str:
        return self.last_timestamp or self.metadata.creation_timestamp
