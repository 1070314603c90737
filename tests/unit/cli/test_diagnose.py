"""No key, token or prompt reaches the archive, and what explains a fault does."""

import json

import pytest

from kvpush_cli.diagnose.archive import redacted_files
from kvpush_cli.diagnose.collect import Collection
from kvpush_cli.diagnose.engine_logs import engine_log
from tests.support.resources import resource

START = "kvpush: starting engine e.1\n(APIServer pid=7) INFO args: {'max_model_len': 4096}\n"
SERVING = START + "(APIServer pid=7) INFO:     Application startup complete.\n"
HEADLESS = "kvpush: starting engine e.1\nINFO Launching vLLM headless\n"


@pytest.mark.parametrize(
    "engine",
    [
        {"env": [{"name": "HF_TOKEN", "value": "hunter2hunter2"}]},
        {"env": [{"name": "ANYTHING", "value": "hunter2hunter2"}]},
        {"env": [{"name": "VLLM_S3_SECRET_KEY", "value": "hunter2hunter2"}]},
        {"args": ["--hf-token", "hunter2hunter2"]},
        {"args": ["--hf-tok=hunter2hunter2"]},
        {"podTemplate": {"spec": {"volumes": [{"csi": {"volumeAttributes": {"secretAccessKey": "hunter2hunter2"}}}]}}},
        {"args": ["--hf_token=hunter2hunter2"]},
        {"podTemplate": {"metadata": {"annotations": {"kvpush.io/metrics-token": "hunter2hunter2"}}}},
    ],
)
def test_a_secret_is_taken_out_of_the_resource_and_of_logs_that_repeat_it(engine):
    manifest = resource(engine=engine, decode={"args": ["--max-num-batched-tokens=8192"]})
    manifest["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(manifest)}
    files = redacted_files(
        Collection({"resource.yaml": manifest}, {"a.log": "with hunter2hunter2, at https://u:pw@host/a?sig=u:pw"})
    )
    assert "hunter2" not in str(files) and "u:pw" not in str(files)
    assert "--max-num-batched-tokens=8192" in files["resource.yaml"]


@pytest.mark.parametrize("before", [SERVING, "", HEADLESS], ids=["whole", "rotated", "headless"])
@pytest.mark.parametrize(
    "line",
    [
        "(APIServer pid=7) INFO Received request chat-1: prompt: 'my diary', params: SamplingParams(n=1)",
        "(APIServer pid=7) DEBUG prompt_token_ids: [4242, 17, 9]",
        """(APIServer pid=7) ERROR ValidationError: [input_value={"content": "it's my diary"}]""",
        "(APIServer pid=7) ERROR ValueError: cannot parse 'dear\r\n(APIServer pid=7) ERROR my diary'",
        "(APIServer pid=7) WARNING 01-01 00:00:00 [parser.py:195] Failed to parse tool call from: my diary",
    ],
)
def test_a_prompt_is_taken_out_of_an_engines_log(before, line):
    frame = '(EngineCore pid=9) ERROR   File "/site-packages/vllm/core.py", line 7, in step'
    frame += "\nRuntimeError: CUDA error: out of memory"
    log = engine_log(f"{before}{'INFO Model loading took 1 GiB' * (before == HEADLESS)}\n{line}\n{frame}")
    assert "diary" not in log and "4242" not in log
    assert log.startswith(before) and log.endswith(frame)


def test_a_prompt_is_taken_out_of_a_crashs_message():
    crash = {"reason": "Crashed", "cause": "ended with status 1: ValueError: bad 'my diary'"}
    pod = {"status": {"containerStatuses": [{"lastState": {"terminated": {"message": "ar my diary', params: x"}}}]}}
    files = redacted_files(
        Collection({"resource.yaml": {"status": {"restarts": {"latest": [crash]}}}, "pods.yaml": [pod]})
    )
    assert "diary" not in str(files) and "ValueError" in files["resource.yaml"]


def test_the_command_of_a_container_that_is_not_ours_is_left_out():
    pod = {"initContainers": [{"name": "fetch", "command": ["curl", "-u", "bob:pw"]}]}
    assert "bob" not in str(
        redacted_files(Collection({"resource.yaml": resource(engine={"podTemplate": {"spec": pod}})}))
    )


def test_a_revisions_spec_is_cleaned_too_and_a_label_of_that_name_is_only_text():
    revision = {"spec": json.dumps({"engine": {"args": ["--hf-token=hunter2hunter2", "--seed=7"]}})}
    manifest = {"metadata": {"labels": {"spec": "large"}}, "status": {"revisions": [revision]}}
    text = redacted_files(Collection({"resource.yaml": manifest}))["resource.yaml"]
    assert "hunter2" not in text and "--seed=7" in text and "spec: large" in text
