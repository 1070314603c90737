"""What is checked before an engine starts, against the real vLLM and NIXL."""

import json
import subprocess

import pytest

from kvpush_connector.contract import Connector, Role, kv_transfer_config
from kvpush_connector.payload import install_payload
from kvpush_lab.engines import engine_environment
from kvpush_lab.fetch.engine import PYTHON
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
