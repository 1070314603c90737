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


def test_it_takes_several_files_and_folders_as_kubectl_does(tmp_path):
    (tmp_path / "deep").mkdir()
    for name, file in {"a": "a.yaml", "b": "b.yml", "c": "deep/c.json", "d": "d.txt"}.items():
        (tmp_path / file).write_text(json.dumps(resource(name)))
    (tmp_path / "kustomization.yaml").write_text("resources: [a.yaml]")

    def names(*arguments):
        output = CliRunner().invoke(app, ["render", *map(str, arguments)]).stdout
        return "".join(
            each["metadata"]["name"][0] for each in yaml.safe_load_all(output) if each["kind"] == "Deployment"
        )

    assert names("-f", tmp_path / "a.yaml", "-f", tmp_path / "d.txt") == "ad"
    assert (names("-f", tmp_path), names("-R", "-f", tmp_path)) == ("ab", "abc")


def pod(**fields):
    return {"podTemplate": {"spec": fields}}


def engine(**fields):
    return pod(containers=[{"name": "vllm", **fields}])


TEMPLATE = "spec.engine.podTemplate.spec"
FOUR_OR_MORE = {"autoscaling": {"minReplicas": 4, "maxReplicas": 8}}
OBJECTIVES = {"objectives": {"timeToFirstTokenMilliseconds": 2000, "timePerOutputTokenMilliseconds": 40}}
CLAIM = pod(
    resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}],
    containers=[{"name": "vllm", "resources": {"claims": [{"name": "gpu"}]}}],
)
NO_GPU = {"resources": {"limits": {"nvidia.com/gpu": 0}}}


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        (
            {"engine": pod(nodeSelecter={})},
            f"error: {TEMPLATE}.nodeSelecter: unknown field: did you mean nodeSelector?",
        ),
        (
            {"engine": engine(name="server")},
            f"error: {TEMPLATE}.containers[0].image: required, because server is a new",
        ),
        (
            {"engine": engine(volumeMounts=[{"name": "a", "mountPath": "/a"}])},
            f"error: {TEMPLATE}.containers[0].volumeMounts[0].name",
        ),
        (
            {"engine": engine(readinessProbe={"httpGet": {"port": "api"}})},
            f"error: {TEMPLATE}.containers[0].readinessProbe",
        ),
        (
            {"engine": engine(ports=[{"containerPort": 8000, "name": "api"}])},
            f"warning: {TEMPLATE}.containers[0].ports[0].name",
        ),
        ({"engine": pod(terminationGracePeriodSeconds=60)}, f"warning: {TEMPLATE}.terminationGracePeriodSeconds: 60 s"),
        ({"engine": pod(tolerations=[{"operator": "Exists"}])}, f"warning: {TEMPLATE}.tolerations[0]"),
        (
            {"decode": {"resources": {"limits": {"nvidia.com/gpu": 4}}}},
            "warning: spec.decode.resources.limits.nvidia.com/gpu: 3 of 4",
        ),
        ({"engine": CLAIM}, f"warning: {TEMPLATE}.containers[0].resources.claims"),
        ({"router": {"fallbackPolicy": "Fail"}}, "warning: spec.router.fallbackPolicy"),
        ({"router": {"fallbackPolicy": "Fail"}, "prefill": FOUR_OR_MORE, "decode": FOUR_OR_MORE, **OBJECTIVES}, ""),
        ({"engine": CLAIM, "prefill": NO_GPU, "decode": NO_GPU}, ""),
        ({"engine": engine(securityContext={"privileged": True})}, ""),
        ({"engine": {"args": [["--seed"]]}}, "error: spec.engine.args[0]: must be a string\n"),
        ({"engine": pod(**{"a\x1b[2J": 1})}, f"error: {TEMPLATE}.a\\x1b[2J: unknown field"),
    ],
)
def test_a_template_is_refused_or_warned_of_once_with_its_fields_path(spec, said):
    result = render(yaml.safe_dump(resource(**spec)))
    assert (result.exit_code, result.stderr.count("\n")) == (said.startswith("error"), bool(said))
    assert result.stderr.startswith(said)


def probed(probe, **spec):
    return resource(
        engine={"podTemplate": {"spec": {"containers": [{"name": "vllm", "livenessProbe": probe}]}}}, **spec
    )


SMALL_SHM = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]}
PUBLIC = {
    "type": "LoadBalancer",
    "annotations": {"service.beta.kubernetes.io/aws-load-balancer-scheme": "internet-facing"},
}
PROBE = "spec.engine.podTemplate.spec.containers[0].livenessProbe.httpGet"


@pytest.mark.parametrize(
    ("manifest", "start"),
    [
        (probed({"httpGet": {"path": "/health", "port": 8200}}), f"warning: {PROBE}.port: the pod lists no port 8200"),
        (probed({"httpGet": {"path": "/healthz", "port": 8000}}), f"warning: {PROBE}.path"),
        (probed({"httpGet": {"port": "http"}}, decode={"parallelism": {"tensor": 16}}), f"warning: {PROBE}.port: only"),
        (
            resource(engine={"podTemplate": {"spec": SMALL_SHM}}, prefill={"kvOffload": {"cpu": "200Gi"}}),
            "warning: spec.engine.podTemplate.spec.volumes[0].emptyDir.sizeLimit",
        ),
        (resource(engine={"args": ["serve", "Qwen/Qwen3-8B"]}), "error: spec.engine.args: give only flags"),
        (resource(decode={"args": ["vllm", "serve"]}), "error: spec.decode.args: give only flags"),
        (resource(router={"service": PUBLIC}), "warning: spec.router.service.type"),
        (
            resource(objectives={"timeToFirstTokenMilliseconds": 9}, kvTransfer={"connector": "NixlPull"}),
            "warning: spec.objectives: with NixlPull they are only measured",
        ),
        (resource(decode={"podTemplate": {"metadata": {"labels": {"kvpush.io/role": "a"}}}}), "warning: spec.decode"),
    ],
    ids=range(9),
)
def test_a_setting_that_undoes_ours_or_does_nothing_is_named(manifest, start):
    assert any(line.startswith(start) for line in render(yaml.safe_dump(manifest)).stderr.splitlines())
