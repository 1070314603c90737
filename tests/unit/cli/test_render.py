import json

import pytest
import yaml
from typer.testing import CliRunner

from kvpush_cli.main import app
from kvpush_cli.render import PlainDumper
from tests.support.resources import resource

PLAIN = yaml.safe_dump(resource())


def render(data):
    return CliRunner().invoke(app, ["render", "-f", "-"], input=data)


def test_it_prints_the_children():
    kinds = [child["kind"] for child in yaml.safe_load_all(render(PLAIN).stdout)]
    assert sorted(kinds) == [
        "Deployment",
        "NetworkPolicy",
        *["PodDisruptionBudget"] * 2,
        "Role",
        "RoleBinding",
        *["Service"] * 3,
        "ServiceAccount",
        *["StatefulSet"] * 2,
    ]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        json.dumps(resource(), indent="\t"),
        f"---\n# a comment\n---\napiVersion: v1\nkind: Secret\n---\n{PLAIN}---\n",
        json.dumps({"kind": "List", "items": [resource() | {"status": {"zone": "a"}}]}),
        PLAIN + "  prefill:\n",
    ],
    ids=["crlf and bom", "utf-16", "json with tabs", "several documents", "kubectl get", "an empty field"],
)
def test_it_reads_files_as_people_save_them(data):
    assert render(data).stdout == render(PLAIN).stdout


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            yaml.safe_dump(resource(prefill={"replicas": -1})),
            "spec.prefill.replicas: must be greater than or equal to 0",
        ),
        (yaml.safe_dump(resource(decode={"replica": 2})), "spec.decode.replica: unknown field"),
        (yaml.safe_dump(resource(model={"uri": "Qwen/Qwen3"})), "spec.model.uri: must be hf://"),
        (yaml.safe_dump(resource("Qwen3.5")), "metadata.name: the name must start with a letter"),
        ("spec: [", "not valid YAML"),
        ("", "holds no document with kind"),
    ],
)
def test_an_invalid_file_exits_1_and_names_the_cause(data, message):
    result = render(data)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("word", ["603e2912", "01234589", "0b101010", "y"])
def test_a_string_that_kubectl_would_read_as_something_else_is_quoted(word):
    assert yaml.dump([word], Dumper=PlainDumper) == f"- '{word}'\n"
