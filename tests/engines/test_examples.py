"""vLLM's own parser and config checks, on each example's arguments and its model's real shape. No GPU is asked."""

import json
import os

import pytest

from kvpush_connector.contract import Role
from kvpush_connector.payload import install_payload
from kvpush_lab.engines import engine_environment
from kvpush_lab.fetch.engine import PYTHON, vllm_overlay
from kvpush_lab.processes import run
from kvpush_operator.manifests.engines import build_stateful_set
from kvpush_operator.manifests.installation import Installation
from tests.support.examples import gpu_examples

pytestmark = pytest.mark.qualify

CHECK = """
import json, sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
command, errors = ServeSubcommand(), {}
parser = command.subparser_init(FlexibleArgumentParser().add_subparsers())
for name, arguments in json.load(sys.stdin).items():
    try:
        flags = parser.parse_args(arguments)
        flags.model = flags.model_tag
        command.validate(flags)
        AsyncEngineArgs.from_cli_args(flags).create_engine_config()
    except (Exception, SystemExit) as error:
        errors[name] = repr(error)
print(json.dumps(errors))
"""
# The lab has no torchvision. A vision model's module imports it, and no check calls it.
TORCHVISION = """
import sys
from unittest.mock import MagicMock
__version__ = "0.25.0"
for name in ("io", "transforms", "transforms.functional", "transforms.v2", "transforms.v2.functional"):
    sys.modules[f"torchvision.{name}"] = MagicMock()
"""
WITH_NO_MACHINE = ["--skip-tokenizer-init", "--distributed-executor-backend=mp", "--load-format=dummy"]


def test_vllm_accepts_every_example(stack, tmp_path):
    commands = {}
    for number, (name, (inference, sizes)) in enumerate(gpu_examples().items()):
        (model := tmp_path / str(number)).mkdir()
        (model / "config.json").write_text(json.dumps(sizes.config))
        for role in Role:
            pod = build_stateful_set(inference, role, 1, Installation(""))["spec"]["template"]["spec"]
            commands[f"{name} {role}"] = [str(model), *pod["containers"][0]["args"][1:], *WITH_NO_MACHINE]
    fbgemm = commands["llama-405b-pipelined/llama-405b-fp8 decode"]
    commands["a control"] = [each for each in fbgemm if each != "--allow-deprecated-quantization"]
    (payload := install_payload(tmp_path / "connector").parent).joinpath("torchvision.py").write_text(TORCHVISION)
    path = [str(payload), *vllm_overlay().values()]
    env = engine_environment("lo") | {"PYTHONPATH": os.pathsep.join(path), "HOME": str(tmp_path)}
    errors = json.loads(run(PYTHON, "-c", CHECK, env=env, stdin=json.dumps(commands)).splitlines()[-1])
    assert "deprecated" in errors.pop("a control")
    assert errors == {}
