"""The lab's container images. There is no registry to pull from, and an engine's files take gigabytes.

So an image is only busybox and an environment, and the runtime mounts Python and the code into every container. Pod
specs stay exactly what they would be in production.
"""

import hashlib
import io
import json
import stat
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.engines import backend_environment, default_backend, engine_environment
from kvpush_lab.errors import LabError
from kvpush_lab.fetch import debian
from kvpush_lab.fetch.engine import VLLM_VERSION, overlay_folder
from kvpush_lab.processes import run
from kvpush_lab.releases import RELEASES, RELEASES_VLLM, import_path, release_folder

PAUSE = "localhost/pause:lab"
KVPUSH_REPOSITORY, KVPUSH_TAG = "localhost/kvpush", "lab"
VLLM = f"localhost/vllm:{VLLM_VERSION}-lab"
OLDER_VLLM = f"localhost/vllm:{RELEASES_VLLM}-lab"  # it works once `vllm_overlay` has installed that version
UNQUALIFIED_VERSION = "0.33.0"
UNQUALIFIED_VLLM = f"localhost/vllm:{UNQUALIFIED_VERSION}-lab"  # likewise


def shared_mounts() -> list[dict[str, object]]:
    # The engine's environment is writable so that Python keeps its bytecode, which halves each later start.
    read_only = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), paths.CHECKOUT, paths.LAB}
    modes = dict.fromkeys(read_only, "ro") | dict.fromkeys((paths.ENGINE_ENV, paths.VLLM_CACHE), "rw")
    return [
        {"source": str(path), "destination": str(path), "type": "bind", "options": ["bind", mode]}
        for path, mode in sorted(modes.items())
    ]


def check_pods_can_read_code() -> None:
    """Refuses mounted code that only its owner can read, because the operator and the routers do not run as root."""
    for folder in (paths.CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)):
        if not folder.stat().st_mode & stat.S_IXOTH:
            raise LabError(f"the lab's pods are not root, and cannot read {folder}; allow it with `chmod -R o+rX`")


def write_images(archive: Path) -> None:
    busybox = next(path for folder in ("bin", "usr/bin") if (path := debian.ROOT / folder / "busybox").exists())
    links = {f"bin/{name}": "busybox" for name in run(busybox, "--list").split() if name != "busybox"}
    links |= {"lib": "usr/lib", "lib64": "usr/lib64"}
    layer = _tar({"bin/busybox": busybox.read_bytes()}, links, folders=("tmp",))
    engine = engine_environment("eth0") | backend_environment(default_backend())
    engine |= {"PATH": f"{paths.ENGINE_ENV}/bin:/bin:/usr/bin", "HOME": "/tmp"}
    kvpush = {"PATH": f"{sys.prefix}/bin:/bin"}
    environments = {
        PAUSE: {"PATH": "/bin"},
        f"{KVPUSH_REPOSITORY}:{KVPUSH_TAG}": kvpush,
        # Each release has an image too, tagged with its commit. It works once that release is unpacked.
        **{
            f"{KVPUSH_REPOSITORY}:{each}": kvpush | {"PYTHONPATH": import_path(release_folder(each))}
            for each in RELEASES
        },
        VLLM: engine,
        OLDER_VLLM: engine | {"PYTHONPATH": str(overlay_folder(RELEASES_VLLM))},
        UNQUALIFIED_VLLM: engine | {"PYTHONPATH": str(overlay_folder(UNQUALIFIED_VERSION))},
    }
    files, manifest = {"layer.tar": layer}, []
    for number, (name, environment) in enumerate(environments.items()):
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Cmd": ["sleep", "inf"], "Env": [f"{key}={value}" for key, value in environment.items()]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        }
        files[f"{number}.json"] = json.dumps(config).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": ["layer.tar"]})
    archive.write_bytes(_tar(files | {"manifest.json": json.dumps(manifest).encode()}, {}))


def _tar(files: Mapping[str, bytes], links: Mapping[str, str], folders: tuple[str, ...] = ()) -> bytes:
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as tar:
        for name in (*files, *links, *folders):
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = 0o755, len(files.get(name, b""))
            if name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[name]
            elif name in folders:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            tar.addfile(entry, io.BytesIO(files.get(name, b"")))
    return output.getvalue()
