"""`kvpush-lab check-vllm` on real wheels, and the start-up check of what no name can show."""

import subprocess

import pytest

from kvpush_connector.contract import Role
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.stack import KVPUSH

pytestmark = pytest.mark.qualify


def check(version):
    done = subprocess.run([f"{KVPUSH}-lab", "check-vllm", version, "--no-engines"], capture_output=True, text=True)
    return done.returncode, done.stdout


def test_it_names_what_an_unqualified_vllm_lacks_and_passes_a_qualified_one(stack):
    status, report = check("0.33.0")
    assert status == 1 and " lacks " in report
    assert check("0.34.0") == (0, "Every name that the connector uses is as expected.\n")


def test_an_engine_that_would_silently_compute_every_prompt_does_not_start(stack):
    """The connector is changed in place of vLLM: it leaves out the parameter that makes a request wait for its KV."""
    core = stack.launcher.parent / "kvpush_connector" / "vllm_adapter" / "core.py"
    core.write_text(core.read_text().replace('{"do_remote_prefill": True, **TRANSFER_ID}', "{}"))
    engine = stack.start_engine(Role.DECODE, Model.DENSE)
    with pytest.raises(LabError):
        stack.wait_for_engines()
    assert "would compute the prompts whose KV it should receive" in engine.log.read_text()
