"""Points the hub's cache and vLLM's compile cache at a volume, so that both outlive the container."""

import os
from collections.abc import Mapping
from pathlib import Path

from kvpush_connector import contract

# The variable that moves each cache, the others that a user may have moved it with, and its folder under ~/.cache.
CACHES = {
    "HF_HOME": (("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"), "huggingface"),
    "VLLM_CACHE_ROOT": (("XDG_CACHE_HOME",), "vllm"),
}


def cache_variables(environment: Mapping[str, str], home: Path) -> dict[str, str]:
    """Returns the variables to set. This is decided in the container, since only there can an image's own be seen.

    A cache that the image or the user has placed stays where it is: it may hold the only copy of the weights.
    """
    volume = environment.get(contract.CACHE_VARIABLE)
    if not volume:
        return {}
    if not os.access(volume, os.W_OK):  # a claim that was filled beforehand. vLLM must be able to write its own cache
        is_on_it = Path(environment.get("VLLM_CACHE_ROOT", "")).is_relative_to(volume)
        return {"VLLM_CACHE_ROOT": str(home / ".cache" / "vllm")} if is_on_it else {}
    return {
        variable: str(Path(volume, folder))
        for variable, (others, folder) in CACHES.items()
        if environment.keys().isdisjoint((variable, *others)) and not _is_provided(home / ".cache" / folder)
    }


def _is_provided(folder: Path) -> bool:
    """Whether the folder holds something, or is on a volume."""
    is_mounted = any(os.path.ismount(each) for each in (folder, *folder.parents[:2]) if each != Path("/"))
    return is_mounted or (os.path.isdir(folder) and any(folder.iterdir()))  # noqa: PTH112  # it may be unreadable
