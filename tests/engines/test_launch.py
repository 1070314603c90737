"""What is checked before an engine starts, against the real vLLM and NIXL."""

import json
import subprocess

import msgspec
import pytest

from kvpush_connector.contract import (
    PREFLIGHT_PASSED,
    PREFLIGHT_VARIABLE,
    Connector,
    Identity,
    Role,
    kv_transfer_config,
)
from kvpush_connector.pair_rules import why_cannot_pair
from kvpush_connector.payload import install_payload
from kvpush_connector.shape import Shape
from kvpush_lab.engines import Model, engine_environment
from kvpush_lab.fetch.engine import PYTHON, vllm_overlay
from kvpush_lab.fetch.models import fetch_tiny_models
from kvpush_lab.processes import run
from kvpush_operator.api import reserved
from kvpush_operator.api.resource import InvalidResource, read_inference
from tests.support.resources import resource

RESTATE_A_DEFAULT = ("--no-", "--disable-auto-tool-choice", "--disable-mm-embeds")
LIST_FLAGS = """
import json
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
print(json.dumps({flag: action.dest for flag, action in parser._option_string_actions.items()}))
"""


BOTH_ROLES = """
    --speculative-config --spec-method --spec-model --spec-tokens --attention-config --enable-auto-tool-choice
    --tool-call-parser --tool-parser-plugin --tool-strict-level --exclude-tools-when-tool-choice-none
    --limit-mm-per-prompt --language-model-only --media-io-kwargs --allowed-local-media-path --allowed-media-domains
    --enable-mm-embeds --interleave-mm-strings --video-pruning-rate --video-pruning-method
""".split()  # noqa: SIM905


def is_refused(flag):
    try:
        read_inference(resource(decode={"args": [flag]}))
    except InvalidResource:
        return True
    return False


def test_the_reserved_flags_are_refused_in_every_spelling_and_no_other_flag_is(stack):
    flags = json.loads(run(PYTHON, "-c", LIST_FLAGS, env=engine_environment("lo")).splitlines()[-1])
    listed = " ".join((reserved.OWNED_FLAGS | reserved.SHARED_FLAGS).values()).split() + BOTH_ROLES
    settings = {flags[flag] for flag in listed}
    wrong = [flag for flag, setting in flags.items() if is_refused(flag) != (setting in settings)]
    assert [flag for flag in wrong if not flag.startswith(RESTATE_A_DEFAULT)] == []
    for flag in listed:
        starts = [flag[:end] for end in range(3, len(flag)) if sum(f.startswith(flag[:end]) for f in flags) == 1]
        assert all(map(is_refused, [*starts, f"{flag}=1", flag[:2] + flag[2:].replace("-", "_")]))


@pytest.mark.parametrize(
    ("backend", "efas", "words"),
    [("LIBFABRIC", "2", "asked for 2 EFA devices and sees 0"), ("LIBFABRIC", "0", "libfabric"), ("NONE", "0", "NONE")],
)
def test_a_fabric_that_is_not_there_ends_the_launch_before_vllm_starts(stack, tmp_path, backend, efas, words):
    config = json.dumps(kv_transfer_config(Connector.KV_PUSH, Role.PREFILL, backend))
    command = [PYTHON, install_payload(tmp_path), "no-such-model", "--kv-transfer-config", config]
    env = engine_environment("lo") | {"KVPUSH_EFAS": efas, "FI_PROVIDER": "efa"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert (done.returncode, done.stdout) == (1, "")
    assert last.startswith("kvpush: FabricUnavailable: ") and words.lower() in last.lower()


def test_the_fabric_check_passes_a_backend_that_does_load(stack, tmp_path):
    install_payload(tmp_path)
    check = "from kvpush_connector.fabric import check_fabric; check_fabric('UCX', 0); print('passed')"
    assert run(PYTHON, "-c", check, env=engine_environment("lo"), cwd=tmp_path) == "passed\n"


def preflight(folder, model, *flags, tensor=1):
    """Runs with no plugin of the lab's, so vLLM finds no platform, as in a pod that has no GPU."""
    config = json.dumps(kv_transfer_config(Connector.KV_PUSH, Role.DECODE, "UCX"))
    command = [PYTHON, install_payload(folder), model, "--kv-transfer-config", config, f"-tp={tensor}", *flags]
    env = engine_environment("lo") | vllm_overlay() | {"VLLM_PLUGINS": "none", "HOME": str(folder)}
    done = subprocess.run(
        command, env=env | {PREFLIGHT_VARIABLE: Shape(tensor).to_json()}, capture_output=True, text=True
    )
    return (done.stderr if done.returncode else done.stdout).splitlines()[-1]


def test_a_preflight_passes_flags_that_only_a_gpu_can_run_and_reports_the_models_real_shape(stack, tmp_path):
    fetch_tiny_models()
    flags = ["--kv-cache-dtype=fp8", "--quantization=fp8", "--attention-backend=FLASH_ATTN", "--enable-lora"]
    said = preflight(tmp_path, Model.ONE_KV_HEAD.source, *flags, tensor=2)
    assert said.startswith(PREFLIGHT_PASSED)
    decode = msgspec.json.decode(said.removeprefix(PREFLIGHT_PASSED), type=Identity)
    assert "KV heads (1)" in why_cannot_pair(msgspec.structs.replace(decode, tensor_parallel_size=1), decode)


@pytest.mark.parametrize(
    ("model", "flags", "tensor", "words"),
    [
        (Model.DENSE.source, ["--max-num-sqes=8"], 1, "InvalidFlag: unrecognized arguments: --max-num-sqes=8. Did you"),
        ("/no/such/model", [], 1, "ModelNotFound"),
        (Model.PACED.source, [], 1, "no file of weights"),
        pytest.param(Model.DENSE.source, ["--max-model-len=99999"], 1, "InvalidConfig", marks=pytest.mark.qualify),
        pytest.param(Model.DENSE.source, [], 3, "divisible by tensor parallel", marks=pytest.mark.qualify),
        pytest.param(Model.DENSE.source, ["--enable-auto-tool-choice"], 1, "InvalidFlag", marks=pytest.mark.qualify),
    ],
    ids=["flag", "path", "weights", "context", "ranks", "half of two flags"],
)
def test_a_preflight_names_the_fault(stack, tmp_path, model, flags, tensor, words):
    fetch_tiny_models()
    assert words in preflight(tmp_path, model, *flags, tensor=tensor)
