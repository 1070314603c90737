"""The container runtime, network tools and promtool, from the system's archive: unpacked here, and never installed."""

import os
import shutil
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import Word, run

PACKAGES = ["busybox-static", "conntrack", "containerd", "containernetworking-plugins", "iproute2", "iptables"]
ROOT = paths.DEBIAN / "root"
LINKS = paths.DEBIAN / "bin"
CNI_PLUGINS = ROOT / "usr/lib/cni"


def fetch_node_tools() -> None:
    build_once(paths.DEBIAN, "Fetch containerd and the network tools", str(PACKAGES), _build)


def tool_environment() -> dict[str, str]:
    """Returns an environment that finds the unpacked programs and their libraries first."""
    folders = [LINKS, paths.KUBERNETES / "bin", *(ROOT / name for name in ("usr/bin", "usr/sbin", "bin", "sbin"))]
    return {
        "PATH": os.pathsep.join([*map(str, folders), "/usr/sbin", "/usr/bin", "/sbin", "/bin"]),
        "LD_LIBRARY_PATH": f"{ROOT}/usr/lib/x86_64-linux-gnu:{ROOT}/lib/x86_64-linux-gnu",
        "XTABLES_LIBDIR": f"{ROOT}/usr/lib/x86_64-linux-gnu/xtables",
    }


def fetch_promtool() -> Path:
    """Fetches promtool from Debian, because conda-forge's Prometheus comes without it."""
    if not shutil.which("apt-get"):
        raise UnsupportedMachine("promtool is fetched from Debian's or Ubuntu's archive")
    folder = paths.LAB / "promtool"
    build_once(folder, "Fetch promtool", "prometheus", lambda: _unpack(["prometheus"], folder))
    # Newer releases have it in a package of its own, which is not fetched if the machine has it.
    return Path(shutil.which("promtool", path=f"{folder}/root/usr/bin:/usr/bin") or "promtool")


def _build() -> None:
    _unpack(PACKAGES, paths.DEBIAN)
    LINKS.mkdir()
    for family in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            (LINKS / f"{family}{suffix}").symlink_to(ROOT / "usr/sbin/xtables-nft-multi")


def _unpack(packages: list[str], folder: Path) -> None:
    lists, downloads = folder / "lists", folder / "downloads"
    for each in (lists / "partial", downloads):
        each.mkdir(parents=True)
    # Package lists of our own, so that the machine's stay as they are.
    apt: list[Word] = ["apt-get", "-o", f"Dir::State::Lists={lists}", "-o", "APT::Sandbox::User=root"]
    apt += ["-o", "Dir::Cache::pkgcache=", "-o", "Dir::Cache::srcpkgcache="]
    run(*apt, "update")
    simulated = run(*apt, "install", "--simulate", "--no-install-recommends", *packages)
    # "Inst name (new)" is a missing dependency; "Inst name [old] (new)" is an upgrade of one that the machine has.
    installs = (line.split() for line in simulated.splitlines() if line.startswith("Inst "))
    missing = {words[1] for words in installs if words[2].startswith("(")}
    run(*apt, "download", *sorted(missing.union(packages)), cwd=downloads)
    for package in downloads.iterdir():
        run("dpkg-deb", "--extract", package, folder / "root")
    shutil.rmtree(lists)
    shutil.rmtree(downloads)
