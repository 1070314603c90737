"""Which vLLM is running. Search for `is_at_least` to find each way in which the qualified versions differ."""

from functools import cache
from importlib import metadata

from packaging.version import Version


@cache
def is_at_least(minor_version: str) -> bool:
    """A release candidate counts as its release."""
    return Version(metadata.version("vllm")).release[:2] >= Version(minor_version).release
