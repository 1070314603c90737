"""Runs the code of each release, taken from Git, against today's."""

import io
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.paths import CHECKOUT
from tests.support.tiers import tier

RELEASES = ["5481e4d"]
PRODUCT_FOLDERS = ("cli", "common", "connector", "operator", "router")


@dataclass
class Tree:
    """A copy of the repository. A process with these variables imports its code, and not the installed code."""

    root: Path

    @property
    def variables(self):
        return {"PYTHONPATH": os.pathsep.join(str(self.root / folder) for folder in PRODUCT_FOLDERS)}

    def python(self, *arguments):
        """Returns what the program printed."""
        command, env = [sys.executable, "-P", *map(str, arguments)], os.environ | self.variables
        return subprocess.run(command, env=env, cwd=self.root, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="package", params=RELEASES)
def released(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param], cwd=CHECKOUT, capture_output=True)
    with tier():
        if archive.returncode:
            raise UnsupportedMachine(f"it needs a Git clone with commit {request.param}: run `git fetch --unshallow`")
    tree = Tree(tmp_path_factory.mktemp(request.param))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tree.root, filter="data")
    for package in PRODUCT_FOLDERS:
        assert tree.python("-c", f"import kvpush_{package} as p; print(p.__file__)").startswith(str(tree.root))
    return tree


@pytest.fixture(scope="package")
def today():
    return Tree(CHECKOUT)
