"""What is known of a request beside its body."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(slots=True)
class Envelope:
    path_parameters: Mapping[str, str] = field(default_factory=dict)
    tenant: str = ""
    isolates_caches: bool = False
    priority: int | None = None  # from its header, which goes before the field
    session: bytes = b""  # the client's name for it
    anchors_key: bytes = b""  # see `Prefix.scope`
