"""Lists the files that this pod can offer, each with its hash."""

import hashlib
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

import msgspec

from kvpush_connector import contract
from kvpush_connector.internal_key import InternalKey
from kvpush_connector.shape import Shape
from kvpush_connector.weights import hash_of_file

WEIGHTS_ROUTE, CACHES_ROUTE = "/kvpush/weights", "/kvpush/caches"  # GET: an `Offer`
FILE_ROUTE = "/kvpush/file/"  # GET, followed by the hash of a file that has been offered
SIGNATURE_HEADER = "X-KVPush-Signature"
REPOSITORY = r"\w[-\w.]*(/\w[-\w.]*)?"
GIT_HASH_LENGTH = 40
SETTLED_SECONDS = 2  # a newer file may still be half written
# Locks, drafts, downloads, and what vLLM has found out about this node's own GPUs.
NOT_OFFERED = re.compile(r"(.*/)?(locks?|tmp(\.[^/]*)?|\.kvpush-[^/]*)(/.*)?|.*\.(lock|tmp)|assets/.*|gpu_p2p_.*")


class File(msgspec.Struct, frozen=True, array_like=True):
    path: str  # within the model's snapshot. For a cache, it starts with that cache's name
    size: int
    hash: str
    mode: int = 0o644
    modified_ns: int = 0  # ninja builds a kernel again if its source looks newer


class Offer(msgspec.Struct, frozen=True):
    files: list[File]
    cache_key: str
    kind: list[str]  # see `own_kind`


def signature(key: InternalKey | None, target: str, body: bytes) -> str:
    """A compile cache is code, so an offer must not come from a stranger who has taken over a peer's address."""
    return key.derive(f"offer {target} {hashlib.sha256(body).hexdigest()}").hex() if key else ""


def new_digest(file: File) -> "hashlib._Hash":
    """The hub knows a small file by its hash in Git, and a large one by its SHA-256."""
    is_in_git = len(file.hash) == GIT_HASH_LENGTH
    return hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False) if is_in_git else hashlib.sha256()


def repository_folder(repository: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE  # which reads HF_HOME as it is imported

    return Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))


def weights_files(repository: str, commit: str) -> Iterator[tuple[File, Path]]:
    """Each is a link to a blob that is named after the hub's own hash. So a copy is checked against the source."""
    snapshot = repository_folder(repository) / "snapshots" / commit
    for path in sorted(snapshot.rglob("*")):
        if path.is_symlink() and path.is_file():
            yield File(str(path.relative_to(snapshot)), path.stat().st_size, path.readlink().name), path.resolve()


def cache_folders() -> dict[str, Path]:
    """Returns where each compiler keeps its work. vLLM's folder also has torch.compile's, and DeepGEMM's by default."""
    home, temporary = Path(os.path.expanduser("~")), Path(tempfile.gettempdir())  # noqa: PTH111  # as vLLM finds it
    user = os.environ.get("LOGNAME") or os.environ.get("USER") or "root"

    def folder(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default)

    return {
        "vllm": folder("VLLM_CACHE_ROOT", folder("XDG_CACHE_HOME", home / ".cache") / "vllm"),
        "triton": folder("TRITON_CACHE_DIR", folder("TRITON_HOME", home) / ".triton" / "cache"),
        "inductor": folder("TORCHINDUCTOR_CACHE_DIR", temporary / f"torchinductor_{user}"),
        "flashinfer": folder("FLASHINFER_WORKSPACE_BASE", home) / ".cache" / "flashinfer",
        "deep-gemm": folder("DG_JIT_CACHE_DIR", home / ".deep_gemm"),
        "tilelang": folder("TILELANG_CACHE_DIR", home / ".tilelang" / "cache"),
        "cute": folder("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", temporary / user / "flash_attention_cute_dsl_cache"),
        "cuda": folder("CUDA_CACHE_PATH", home / ".nv" / "ComputeCache"),
    }


def cache_files() -> Iterator[tuple[File, Path]]:
    for name, folder in cache_folders().items():
        for path in sorted(folder.rglob("*")):
            if (
                path.is_symlink()
                or not path.is_file()
                or NOT_OFFERED.fullmatch(within := str(path.relative_to(folder)))
            ):
                continue
            if (about := path.stat()).st_mtime < time.time() - SETTLED_SECONDS:
                digest = _hash_of(path, about.st_size, about.st_mtime_ns)
                yield File(f"{name}/{within}", about.st_size, digest, about.st_mode & 0o777, about.st_mtime_ns), path


@lru_cache(maxsize=2**17)
def _hash_of(path: Path, *_version: int) -> str:
    return hash_of_file(path)[1]


@cache
def cache_key() -> str:
    """Hashes what compiled code depends on, beyond the flags and shapes by which each cache keys its own entries.

    The folders count too, since Triton and ninja write whole paths into their files.
    """
    packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    nvidia = Path("/proc/driver/nvidia")
    about = "".join(each.read_text() for each in (*nvidia.glob("version"), *nvidia.glob("gpus/*/information")))
    gpus = sorted({line for line in about.splitlines() if line.startswith(("Model:", "NVRM version:"))})
    facts = [packages, gpus, sys.version, platform.machine(), list(map(str, cache_folders().values()))]
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()


def own_kind() -> list[str]:
    """Its pairing key, StatefulSet and place in its engine. A peer that shares them has compiled the same."""
    pod, shape = os.environ.get(contract.ENGINE_NAME_VARIABLE, ""), os.environ.get(contract.SHAPE_VARIABLE, "{}")
    place = Shape.from_json(shape).locate(pod)[1]
    return [os.environ.get(contract.PAIRING_KEY_VARIABLE, ""), pod.rpartition("-")[0], str(place)]
