"""Checks vLLM's version. The connector uses private parts of vLLM, so an unknown version must fail at once."""

from importlib import metadata

from packaging.version import InvalidVersion, Version

QUALIFIED_VERSIONS = ("0.34.0", "0.35.0", "0.36.0")  # the releases that the tests run on


class UnknownVllm(RuntimeError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. The KVPush connector is qualified for vLLM {', '.join(QUALIFIED_VERSIONS)}, and their"
            " patch releases. Use an image with one of those, or set `kvTransfer.connector: NixlPush` to run"
            " vLLM's own push connector, which cannot split a model that has a sliding window."
        )


def check_vllm_version(version: str | None = None) -> None:
    """Raises unless the version is qualified. `vllm_adapter` then checks each part that it uses as it loads."""
    try:
        version = version or metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UnknownVllm("this image's python3 has no vLLM") from None
    if not _is_qualified(version):
        raise UnknownVllm(f"this image has vLLM {version}")


def _is_qualified(version: str) -> bool:
    """Whatever comes after a qualified release in its minor version counts: patches, local tags and builds from Git."""
    try:
        found = Version(version)
    except InvalidVersion:
        return False
    return any(found.release[:2] == each.release[:2] and found >= each for each in map(Version, QUALIFIED_VERSIONS))
