"""Copies this package to where an engine's container can run it."""

import shutil
from pathlib import Path

LAUNCH_SCRIPT = "launch.py"
PLUGIN_NAME = "kvpush"
# The kernel drops a signal that a container's first process does not handle, so the handler comes before any import.
LAUNCH_TEXT = """\
import os, signal

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

from kvpush_connector.launcher import main

main()
"""
ENTRY_POINTS = f"""\
[vllm.general_plugins]
{PLUGIN_NAME} = kvpush_connector.plugin:register

[vllm.stat_logger_plugins]
{PLUGIN_NAME} = kvpush_connector.vllm_adapter.stat_logger:KeepsStatisticsOn
"""


def install_payload(folder: Path) -> Path:
    """Copies the package into the folder, and returns the script there that starts vLLM."""
    package = Path(__file__).parent
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, folder / package.name, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
    # How vLLM finds a plugin, and so runs it in each of its processes.
    about = folder / f"{package.name}-0.dist-info"
    about.mkdir(exist_ok=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package.name}\nVersion: 0\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    script = folder / LAUNCH_SCRIPT
    script.write_text(LAUNCH_TEXT)
    return script
