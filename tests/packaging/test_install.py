import shutil
import sys

import pytest
from uv import find_uv_bin

from kvpush_lab import paths
from kvpush_lab.processes import run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed in a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=paths.CHECKOUT).splitlines():
        if (paths.CHECKOUT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(paths.CHECKOUT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test", cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_kvpush_works_outside_the_checkout(source, repository, tmp_path):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    if source == "wheel":
        run(find_uv_bin(), "build", "--out-dir", tmp_path, repository)  # by way of the source distribution
        run(find_uv_bin(), "pip", "install", "--python", programs / "python", *tmp_path.glob("*.whl"))
    else:
        run(programs / "pip", "install", "--no-compile", f"git+{repository.as_uri()}")

    example = (repository / "examples" / "p5en.yaml").read_text()
    assert "kind: StatefulSet" in run(programs / "kvpush", "render", "-f", "-", stdin=example, cwd=tmp_path)
    run(programs / "kvpush", "install-connector", tmp_path / "payload")
    assert (tmp_path / "payload" / "kvpush_connector" / "engine" / "connector.py").exists()
    commands = "kvpush_cli.router, kvpush_cli.bench.run, kvpush_cli.size.run, kvpush_capacity.bench.agent"
    run(programs / "python", "-c", f"import kvpush_operator.runtime.main, {commands}", cwd=tmp_path)
