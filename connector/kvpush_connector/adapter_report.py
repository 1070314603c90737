"""The LoRA adapters that an engine is asked to hold, and those that it does."""

from typing import Annotated

import msgspec

MOST_ADAPTERS = 64
ADAPTER_HEADER = "X-KVPush-Adapter"  # from a router: the version that the request must get
RETIRED_SECONDS = 3600  # for which a replaced version still serves the streams that began with it

Text = Annotated[str, msgspec.Meta(max_length=1024)]


class WantedAdapter(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    origin: str  # a digest of its uri and revision in the spec
    source: str  # a hub repository, an s3:// path, or a folder in the pod
    revision: str | None = None  # on the hub: the commit, once the first engine has resolved it


class Adapter(msgspec.Struct, frozen=True, omit_defaults=True):
    """One that is loading, or has failed, has no version. An earlier one of its name may serve meanwhile."""

    name: Text
    origin: Text
    version: Text = ""  # a digest of its files
    commit: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{40}\Z")] | None = None
    problem: Text | None = None
    is_retired: bool = False

    @property
    def is_current(self) -> bool:
        return bool(self.version) and not self.is_retired

    @property
    def is_loading(self) -> bool:
        return not (self.version or self.problem)
