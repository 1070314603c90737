import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.progress import step


def build_once(folder: Path, title: str, recipe: str, build: Callable[[], None]) -> None:
    """Build a folder afresh, unless an earlier build of the same recipe ran to its end."""
    stamp = folder / ".recipe"
    digest = hashlib.sha256(f"{paths.CHECKOUT}\n{folder}\n{recipe}".encode()).hexdigest()  # paths get baked in
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == digest:
            return
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with step(title):
            build()
        stamp.write_text(digest)
