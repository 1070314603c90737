import os
from contextlib import contextmanager

import pytest

from kvpush_lab.errors import UnsupportedMachine


@contextmanager
def tier():
    """A tier that this machine cannot run is skipped with its reason, except in CI, where every tier must run."""
    try:
        yield
    except UnsupportedMachine as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this tier cannot run here: {error}")
