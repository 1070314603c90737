"""Runs the code of each release, taken from Git, against today's."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from kvpush_lab.paths import CHECKOUT
from kvpush_lab.releases import PRODUCT_FOLDERS, RELEASES, import_path, unpack_release
from tests.support.tiers import tier


@dataclass
class Tree:
    """A copy of the repository. A process with these variables imports its code, and not the installed code."""

    root: Path

    @property
    def is_first_release(self):
        return self.root.name == RELEASES[0]

    @property
    def variables(self):
        return {"PYTHONPATH": import_path(self.root)}

    def python(self, *arguments):
        """Returns what the program printed."""
        command, env = [sys.executable, "-P", *map(str, arguments)], os.environ | self.variables
        return subprocess.run(command, env=env, cwd=self.root, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="package", params=RELEASES)
def released(request):
    with tier():
        tree = Tree(unpack_release(request.param))
    for package in (each for each in PRODUCT_FOLDERS if (tree.root / each).is_dir()):
        assert tree.python("-c", f"import kvpush_{package} as p; print(p.__file__)").startswith(str(tree.root))
    return tree


@pytest.fixture(scope="package")
def today():
    return Tree(CHECKOUT)
