"""Checks vLLM's version. The connector uses private parts of vLLM, so an unknown version must fail at once."""

import re
from importlib import metadata

QUALIFIED_VERSIONS = ("0.34.0", "0.35.0")  # the releases that the tests run on
_MINORS = [version.rpartition(".")[0] for version in QUALIFIED_VERSIONS]
# A patch or post release, with any local tag such as +cu130. A build from Git of a later commit than such a release
# calls itself a development release of the next patch, so those count too; but none that leads up to patch 0.
_ACCEPTED = re.compile(r"(\d+\.\d+)\.(0(\.post\d+)?|[1-9]\d*(rc\d+)?(\.post\d+)?(\.dev\d+)?)(\+.*)?")


class UnknownVllm(RuntimeError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. The KVPush connector is qualified for vLLM {' and '.join(QUALIFIED_VERSIONS)}, and their"
            " patch releases. Use an image with one of those, or set `kvTransfer.connector: NixlPush` to run"
            " vLLM's own push connector."
        )


def check_vllm_version(version: str | None = None) -> None:
    """Raises unless the version is qualified. `vllm_adapter` then checks each part that it uses as it loads."""
    try:
        version = version or metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UnknownVllm("this image's python3 has no vLLM") from None
    if not (parts := _ACCEPTED.fullmatch(version)) or parts[1] not in _MINORS:
        raise UnknownVllm(f"this image has vLLM {version}")
