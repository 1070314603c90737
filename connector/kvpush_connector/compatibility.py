"""KVPushConnector builds on private parts of vLLM. On a version that it does not know, it must fail, never guess."""

import re
from importlib import metadata

QUALIFIED_VERSIONS = ("0.34.0", "0.35.0")


class UnknownVllm(RuntimeError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. The KVPush connector is qualified for vLLM {' and '.join(QUALIFIED_VERSIONS)}. Use an image"
            " with one of those, or set `kvTransfer.connector: NixlPush` to run vLLM's own push connector."
        )


def check_vllm_version(version: str | None = None) -> None:
    """A local build tag, such as +cu130, names the same source."""
    try:
        version = version or metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UnknownVllm("this image's python3 has no vLLM") from None
    if re.sub(r"\+.*", "", version) not in QUALIFIED_VERSIONS:
        raise UnknownVllm(f"this image has vLLM {version}")
