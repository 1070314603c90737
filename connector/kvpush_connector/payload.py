"""Copies this package to where an engine's container can run it."""

import shutil
from pathlib import Path

LAUNCH_SCRIPT = "launch.py"


def install_payload(folder: Path) -> Path:
    """Copies the package into the folder, and returns the script there that starts vLLM."""
    package = Path(__file__).parent
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, folder / package.name, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
    # How vLLM finds a plugin, and so runs it in each of its processes.
    about = folder / f"{package.name}-0.dist-info"
    about.mkdir(exist_ok=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package.name}\nVersion: 0\n")
    (about / "entry_points.txt").write_text(f"[vllm.general_plugins]\nkvpush = {package.name}.last_error:register\n")
    script = folder / LAUNCH_SCRIPT
    script.write_text("from kvpush_connector.launcher import main\n\nmain()\n")
    return script
