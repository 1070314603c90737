"""Gives each node a cgroup of its own, which it sees as the root. Handles both cgroup v1 and v2."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.processes import libc, run, wait_until

ROOT = Path("/sys/fs/cgroup")
CLONE_NEWCGROUP = 0x02000000


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def cluster_cgroups(name: str) -> list[Path]:
    """Returns the cluster's cgroup in each hierarchy."""
    if is_v2():
        # Not below the caller's own: in v2, a cgroup that holds processes cannot give controllers to its children.
        return [ROOT / name]
    return [mount / own.lstrip("/") / name for mount, _, own in _v1_hierarchies()]  # the caller's limits still apply


def create(cgroup: Path) -> None:
    try:
        cgroup.mkdir(exist_ok=True)
        if is_v2():
            if cgroup.parent != ROOT:  # the machine's own root is left as it is
                _pass_controllers_down(cgroup.parent)
        elif (cgroup / "cpuset.cpus").exists():  # it starts empty, and takes no process until it is filled
            for name in ("cpuset.cpus", "cpuset.mems"):
                (cgroup / name).write_text((cgroup.parent / name).read_text())
    except OSError as error:
        raise UnsupportedMachine(f"cannot make the cgroup {cgroup}: {error.strerror}") from error


@contextmanager
def memory_cap(process: int, most_bytes: int) -> Iterator[None]:
    """Caps the memory of a process and of its later children. They must have ended by the end of the block."""
    cgroups = cluster_cgroups(f"kvpush-lab-{process}")
    (cgroup,) = (each for each in cgroups if is_v2() or each.relative_to(ROOT).parts[0] == "memory")
    create(cgroup)
    try:
        (cgroup / ("memory.max" if is_v2() else "memory.limit_in_bytes")).write_text(str(most_bytes))
        (cgroup / "cgroup.procs").write_text(str(process))
        yield
    finally:
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text(), "the capped processes to end")
        cgroup.rmdir()


def enter(cgroups: list[Path]) -> None:
    """Moves this process into a node's cgroups, and into a namespace in which they are the root."""
    for cgroup in cgroups:
        create(cgroup)
        (cgroup / "cgroup.procs").write_text("0")  # 0 means the writer
    if libc.unshare(CLONE_NEWCGROUP):
        raise UnsupportedMachine("cannot make a cgroup namespace")


def mount_sys() -> None:
    """Mounts the node's own /sys. Call it after `enter`, in a mount namespace of the node's own."""
    v2, hierarchies = is_v2(), _v1_hierarchies()
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    if v2:
        run("mount", "-t", "cgroup2", "none", ROOT)
        (ROOT / "init").mkdir()
        (ROOT / "init" / "cgroup.procs").write_text("0")  # to leave the root free to pass its controllers down
        _pass_controllers_down(ROOT)
        return
    run("mount", "-t", "tmpfs", "tmpfs", ROOT)
    for mount, controllers, _ in hierarchies:
        mount.mkdir()
        if controllers:
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            run("mount", "-t", "cgroup", "-o", options, "cgroup", mount)
        else:
            run("mount", "-t", "cgroup2", "none", mount)
        for controller in controllers.split(",") if "," in controllers else ():
            (ROOT / controller).symlink_to(mount.name)


def remove(cgroup: Path) -> None:
    def try_to_remove() -> bool:
        try:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                Path(folder).rmdir()
        except OSError:  # its last processes are still exiting
            return False
        return True

    wait_until(try_to_remove, f"{cgroup} to empty", timeout=30)


def _v1_hierarchies() -> list[tuple[Path, str, str]]:
    """Returns each cgroup v1 hierarchy's mount point, its controllers, and this process's place in it."""
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if (mount := ROOT / (controllers.removeprefix("name=") or "unified")).exists():
            found.append((mount, controllers, own))
    return found


def _pass_controllers_down(cgroup: Path) -> None:
    passed = (cgroup / "cgroup.subtree_control").read_text().split()
    if missing := [name for name in (cgroup / "cgroup.controllers").read_text().split() if name not in passed]:
        (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in missing))
