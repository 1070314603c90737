"""The code of each release, taken from Git, so that it can be run against today's."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.fetch.once import build_once

RELEASES = ["5481e4d", "acd01ac"]
RELEASES_VLLM = "0.35.0"  # the newest that all of their connectors accept
PRODUCT_FOLDERS = ("capacity", "cli", "common", "connector", "operator", "router")


def release_folder(commit: str) -> Path:
    return paths.LAB / "releases" / commit


def import_path(root: Path) -> str:
    """The PYTHONPATH with which a process imports that tree's code, and not the installed code."""
    return os.pathsep.join(str(root / folder) for folder in PRODUCT_FOLDERS)


def unpack_release(commit: str) -> Path:
    folder = release_folder(commit)

    def unpack() -> None:
        archive = subprocess.run(["git", "archive", commit], cwd=paths.CHECKOUT, capture_output=True, check=False)
        if archive.returncode:
            raise UnsupportedMachine(f"it needs a Git clone with commit {commit}: run `git fetch --unshallow`")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")

    build_once(folder, f"Unpack release {commit}", commit, unpack)
    return folder
