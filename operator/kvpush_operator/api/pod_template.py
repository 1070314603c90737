"""A pod template, typed only as far as kvpush reads it. The API server checks the rest, in the children."""

from typing import Annotated

from pydantic import Field

from kvpush_operator.api.base import OpenPart, Part, Strings

Name = Annotated[str, Field(max_length=253)]


class Named(OpenPart):
    name: Name
    """Its name, by which it is merged."""


class VolumeMount(OpenPart):
    mount_path: Annotated[str, Field(max_length=1024)]
    """Where it is mounted."""


class Container(Named):
    image: str | None = None
    """For a container of your own."""
    command: list[str] | None = None
    """For a container of your own."""
    args: list[str] | None = None
    """For a container of your own."""
    env: Annotated[list[Named], Field(max_length=128)] = []
    """Environment variables."""
    volume_mounts: Annotated[list[VolumeMount], Field(max_length=64)] = []
    """Mounts, anywhere but under /kvpush."""


class PodSpec(OpenPart):
    containers: Annotated[list[Container], Field(max_length=16)] = []
    """Changes to kvpush's container, and containers of your own."""
    init_containers: Annotated[list[Container], Field(max_length=16)] = []
    """Init containers of your own."""
    volumes: Annotated[list[Named], Field(max_length=64)] = []
    """Volumes of your own."""


class PodMetadata(Part):
    labels: Strings = {}
    """Labels for the pods."""
    annotations: Strings = {}
    """Annotations for the pods."""


class PodTemplate(Part):
    metadata: PodMetadata = PodMetadata()
    """The pods' labels and annotations."""
    spec: PodSpec = PodSpec()
    """Any field of a pod's spec."""
