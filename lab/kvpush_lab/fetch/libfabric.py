"""What NIXL's LIBFABRIC plugin links and its wheel leaves out, and the lab's own library that stands in for EFA."""

import shutil
from pathlib import Path

from kvpush_connector.fabric import LOAD_BACKEND
from kvpush_lab import paths
from kvpush_lab.fetch.conda import install_packages
from kvpush_lab.fetch.engine import PYTHON, fetch_engine
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import Word, run

SOURCES = paths.CHECKOUT / "lab" / "fabric"
LIBRARIES = paths.LIBFABRIC / "lib"
LIKE_EFA = LIBRARIES / "like_efa.so"
ENVIRONMENT = {
    "LD_LIBRARY_PATH": f"{LIBRARIES}:{paths.LIBFABRIC}/runtime/lib",
    "LD_PRELOAD": str(LIKE_EFA),
    "FI_PROVIDER": "tcp",
}

RUNTIME = ["libfabric1=2.3", "libhwloc=2"]
# Later builds of libfabric have no headers. The tables that we use have the same layout in both versions.
BUILD_TOOLS = ["gcc_impl_linux-64=14", "libfabric=1.15"]


def fetch_libfabric() -> None:
    fetch_engine()
    sources = [source.read_text() for source in sorted(SOURCES.iterdir())]
    build_once(paths.LIBFABRIC, "Fetch libfabric", str([RUNTIME, BUILD_TOOLS, sources]), _build)


def _build() -> None:
    runtime, tools = paths.LIBFABRIC / "runtime", paths.LIBFABRIC / "tools"
    install_packages(runtime, RUNTIME)
    install_packages(tools, BUILD_TOOLS)
    LIBRARIES.mkdir()

    def link(library: Path, *inputs: Word) -> None:
        options = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{library.name}", f"-I{tools}/include"]
        run(tools / "bin" / "x86_64-conda-linux-gnu-gcc", *options, "-o", library, *inputs)

    link(LIKE_EFA, SOURCES / "like_efa.c")
    for name in ("libcuda.so.1", "libcudart.so.13"):
        link(LIBRARIES / name, SOURCES / "no_gpu.c", "-Wl,--default-symver")
    shutil.rmtree(tools)
    run(PYTHON, "-c", LOAD_BACKEND, "LIBFABRIC", env=ENVIRONMENT | {"AWS_EC2_METADATA_DISABLED": "true"})
