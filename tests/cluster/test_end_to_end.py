import base64
import json
import re
import signal
import tarfile
import uuid
from subprocess import PIPE, Popen
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import yaml

from kvpush_common.plan import read_plan
from kvpush_lab import client, deploy, paths
from kvpush_lab.engines import Model, default_backend
from kvpush_lab.errors import LabError
from kvpush_lab.processes import run, wait_until
from kvpush_lab.stack import KVPUSH
from tests.support.asking import complete, computed_tokens, pushes, unsplit
from tests.support.doors import assert_side_channel_is_closed, stranger
from tests.support.prometheus import prometheus
from tests.support.resources import conditions

ROUTERS = "kvpush.io/instance=smol,kvpush.io/role=router"
STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a green book. " * 8


@pytest.fixture(scope="module")
def kubectl(cluster):
    whole_node = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    placement, router = {"zone": "us-west-2a"}, {"minRemotePrefillTokens": 0}
    resource = deploy.lab_resource(
        "smol", Model.REAL, prefill=whole_node, decode=whole_node, router=router, placement=placement
    )
    cluster.kubectl.apply(resource)
    cluster.kubectl("wait", "--for=condition=Ready", "di/smol", "--timeout=400s")
    assert complete(deploy.service_url(cluster.kubectl, "smol"), "Ready means", 1)[0]
    deploy.wait_for_routers(cluster.kubectl, "smol")
    yield cluster.kubectl
    cluster.kubectl("delete", "di", "smol", "--cascade=foreground", "--timeout=90s")


def only_engine(kubectl, role):
    (name_and_url,) = deploy.pod_urls(kubectl, "smol", role).items()
    return name_and_url


@pytest.mark.parametrize("stream", [False, True])
def test_kv_crosses_between_nodes_and_the_answer_equals_an_unsplit_engines(kubectl, stream):
    (_, prefill), (decode_name, decode) = only_engine(kubectl, "prefill"), only_engine(kubectl, "decode")
    prompt = f"Story {stream}. {STORY} One night,"
    pushed, computed = pushes(prefill, peer=decode_name), computed_tokens(decode)

    answer, served = complete(deploy.service_url(kubectl, "smol"), prompt, 24, stream=stream)

    assert served == "split"
    assert len(answer.split()) > 10
    assert computed_tokens(decode) - computed <= 1  # only the last token, to sample from it
    wait_until(lambda: pushes(prefill, peer=decode_name) > pushed, "prefill to count the push", 10)
    assert answer == unsplit(prefill, prompt, 24)


def test_chat_and_models_are_served(kubectl):
    url = deploy.service_url(kubectl, "smol")
    (model,) = client.request_json(f"{url}/v1/models")["data"]
    body = {"model": model["id"], "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    reply = client.request_json(f"{url}/v1/chat/completions", body | {"temperature": 0, "max_tokens": 16})
    assert model["id"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_each_engine_shows_its_nodes_topology(kubectl):
    identities = [
        client.request_json(f"{only_engine(kubectl, role)[1]}/kvpush/identity") for role in ("prefill", "decode")
    ]
    assert {identity["topology"]["node"] for identity in identities} == {"p5en-a1", "p5en-a2"}
    for identity in identities:
        assert identity["topology"]["zone"] == "us-west-2a"
        assert identity["topology"]["network_layers"] == ["nn-a", "nn-a-spine", f"nn-{identity['topology']['node']}"]
        assert identity["pairing_key"] == kubectl.get("di", "smol")["status"]["pairingKey"]


def test_the_operator_publishes_a_plan_for_the_pair(kubectl):
    config_map = wait_until(lambda: kubectl.get("configmap", "smol-pairing"), "the plan")
    weights = {pair: planned.weight for pair, planned in read_plan(config_map).pairs().items()}
    assert weights == {(only_engine(kubectl, "prefill")[0], only_engine(kubectl, "decode")[0]): 1}


def test_kv_over_tcp_on_a_p5en_profile_is_noticed_and_shown(kubectl):
    wait_until(lambda: conditions(kubectl.get("di", "smol"))["TransferHealthy"]["reason"] == "BandwidthLow", "the news")
    about_it = [event for event in kubectl.items("events") if event["involvedObject"]["name"] == "smol"]
    warned_of = {event["reason"] for event in about_it if event["type"] == "Warning"}
    is_expected = default_backend() == "LIBFABRIC"  # for which the spec itself asks for TCP
    idle_gpus = {"DoubtfulSetting"}  # each engine takes a whole node, and uses one GPU
    assert warned_of == idle_gpus | (set() if is_expected else {"BandwidthLow"})
    (pair,) = json.loads(run(KVPUSH, "status", "smol", "-o", "json", env=kubectl.environment()))["pairs"]
    assert (pair["weight"], pair["state"]) == (1, "active")
    assert 0 < pair["latencySeconds"] < 10
    shown = run(KVPUSH, "status", "smol", env=kubectl.environment())
    assert "100% active" in shown and re.search(r"^decode-\S+ .* \d+% +\d+%$", shown, re.MULTILINE)


def test_each_engine_sees_the_efas_that_it_asked_for_and_uses_the_labs_backend(kubectl):
    for role in ("prefill", "decode"):
        name, url = only_engine(kubectl, role)
        assert len(kubectl("exec", name, "--", "ls", "/dev/infiniband").split()) == 2
        assert client.request_json(f"{url}/kvpush/identity")["backend"] == default_backend()


def test_verify_passes_by_way_of_the_api_server(kubectl):
    command = [KVPUSH, "verify", "smol", "--max-prompt-tokens=65", "-o", "json"]
    (pair,) = json.loads(run(*command, env=kubectl.environment()))["pairs"]
    assert (pair["passed"], pair["backend"]) == (True, default_backend())
    assert (pair["prefill"], pair["decode"]) == tuple(only_engine(kubectl, role)[0] for role in ("prefill", "decode"))


@pytest.mark.qualify
def test_bench_keeps_off_users_and_when_told_to_go_on_sends_from_a_pod_and_cleans_up_after_ctrl_c(kubectl, tmp_path):
    (trace := tmp_path / "short.jsonl").write_text('{"timestamp": 0, "input_length": 40, "output_length": 2}')
    command = [KVPUSH, "bench", "smol", f"--load={trace}", "--seconds=5", "--tpot-objective-ms=9000"]
    command += ["--ttft-objective-ms=9000", f"--page={tmp_path / 'page.html'}"]
    complete(deploy.service_url(kubectl, "smol"), "A user", 1)
    with pytest.raises(LabError, match="it is serving users"):
        run(*command, env=kubectl.environment())
    before = deploy.engine_containers(kubectl, "smol"), kubectl.get("di", "smol")["metadata"]["generation"]
    with Popen([*command, "--while-serving"], env=kubectl.environment(), stderr=PIPE, text=True) as bench:
        try:
            lines = [bench.stderr.readline() for _ in range(2)]
        finally:
            bench.send_signal(signal.SIGINT)
        assert re.match(r"1/3 as configured, .* on time, p90 TTFT \d", lines[1]), lines
        assert "interrupted" in bench.stderr.read()
    assert not kubectl.items("jobs,pods", "kvpush.io/role=bench")
    assert before == (deploy.engine_containers(kubectl, "smol"), kubectl.get("di", "smol")["metadata"]["generation"])


def test_diagnose_collects_from_every_pod_and_holds_no_key(kubectl, tmp_path):
    run(KVPUSH, "diagnose", "smol", "-o", tmp_path / "report.tar.gz", env=kubectl.environment())
    with tarfile.open(tmp_path / "report.tar.gz") as archive:
        files = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
    decode, key = only_engine(kubectl, "decode")[0], deploy.internal_key(kubectl, "smol")
    assert "missing.yaml" not in files and {"resource.yaml", "events.yaml", "plan.json", "doctor.json"} <= files.keys()
    commit = kubectl.get("di", "smol")["status"]["model"]["commit"]
    assert json.loads(files[f"pods/{decode}/identity.json"])["commit"] == commit in files[f"pods/{decode}/vllm.log"]
    assert sum(name.endswith("metrics.txt") for name in files) == 4
    assert not any(secret in str(files) for secret in (key.text, key.metrics_token, "lighthouse"))


def test_a_probe_of_a_closed_route_learns_only_the_engines_health(kubectl):
    probe = Request(f"{only_engine(kubectl, 'decode')[1]}/v1/models", headers={"User-Agent": "kube-probe/1.34"})
    with build_opener(ProxyHandler({})).open(probe) as response:
        assert (response.status, response.read()) == (200, b"")


def test_a_pod_of_another_namespace_is_refused_by_engines_and_by_the_routers_internal_routes(kubectl):
    """No NetworkPolicy is enforced in the lab."""
    with stranger(kubectl) as call:
        for role in ("prefill", "decode"):
            url = only_engine(kubectl, role)[1]
            closed = ["/v1/models", "/kvpush/identity", "/kvpush/metrics", "/kvpush/requests", "/docs"]
            posts = ["/v1/completions", "/kvpush/gone", "/kvpush/release/a", "/tokenize"]
            assert (
                call(*(("GET", url + path) for path in closed), *(("POST", url + path) for path in posts)) == [403] * 9
            )
            side_channel = url.replace("http", "tcp").replace("8000", "5600")
            assert call(("GET", f"{url}/health"), ("GET", f"{url}/metrics"), ("ZMQ", side_channel)) == [200, 200, 403]
            assert_side_channel_is_closed(
                client.request_json(f"{url}/kvpush/identity"), deploy.internal_key(kubectl, "smol")
            )
        for url in (deploy.service_url(kubectl, "smol"), *deploy.pod_urls(kubectl, "smol", "router").values()):
            assert call(("GET", f"{url}/kvpush/account"), ("GET", f"{url}/v1/models")) == [403, 200]


def test_an_engine_has_no_api_token_and_serving_goes_on_with_the_operator_down(kubectl):
    assert not kubectl.succeeds("exec", only_engine(kubectl, "decode")[0], "--", "ls", "/var/run/secrets/kubernetes.io")
    home = kubectl.within("kvpush-system")
    home("scale", "deployment/kvpush-operator", "--replicas=0")
    try:
        wait_until(lambda: not home.items("pods"), "the operator to stop")
        assert complete(deploy.service_url(kubectl, "smol"), f"Alone. {STORY}", 2)[1] == "split"
    finally:
        home("scale", "deployment/kvpush-operator", "--replicas=2")


def set_keys(kubectl, **tenants):
    """A change to a pod makes its kubelet fetch the Secret now, and not within a minute and a half."""
    data = {name: base64.b64encode(keys.encode()).decode() for name, keys in tenants.items()}
    kubectl.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "teams"}, "data": data})
    kubectl("annotate", "pods", "--selector", ROUTERS, "--overwrite", f"nudge={uuid.uuid4()}")


def ask(url, key):
    body = {"prompt": f"{uuid.uuid4()} {STORY}", "max_tokens": 4, "stream": True}
    try:
        with client.request(f"{url}/v1/completions", body, headers={"X-Api-Key": key}) as response:
            return response.read() and response.status
    except HTTPError as error:
        with error:
            return error.status


@pytest.fixture(scope="module")
def shared_url(kubectl):
    """From here on the model has tenants, and its routers are behind a Service that lists them only while `/ready`."""
    ready = {"containers": [{"name": "router", "readinessProbe": {"httpGet": {"path": "/ready"}}}]}
    spec = {"selector": {"model": "qwen"}, "ports": [{"name": "http", "port": 8000, "targetPort": "http"}]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "qwen"}, "spec": spec}
    set_keys(kubectl, search="first")
    router = {"podTemplate": {"metadata": {"labels": {"model": "qwen"}}, "spec": ready}}
    router["tenantKeysSecretRef"] = {"name": "teams"}
    kubectl("patch", "di", "smol", "--type=merge", "-p", json.dumps({"spec": {"router": router}}))
    kubectl.apply(service)
    deploy.wait_until_settled(kubectl, "smol")
    deploy.wait_for_routers(kubectl, "smol")
    return deploy.service_url(kubectl, "qwen")


def test_every_query_of_the_alerts_and_the_dashboard_has_data_in_a_real_prometheus(
    kubectl, shared_url, prometheus_program, tmp_path
):
    files = paths.CHART / "files"
    (group,) = yaml.safe_load((files / "alerts.yaml").read_text())["groups"]
    queries = {re.sub(r" (<|>|==) [\d.]+$", "", rule["expr"]) for rule in group["rules"]}  # less the threshold
    dashboard = (files / "dashboard.json").read_text()
    for name, value in {"$namespace": "default", "$resource": "smol", "$__rate_interval": "1m"}.items():
        dashboard = dashboard.replace(name, value)
    queries |= {target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]}
    queries |= {
        f"count by ({label}) ({series})"
        for series, label in re.findall(r"label_values\((.*), (\w+)\)", dashboard.replace("\\", ""))
    }
    queries.add("kvpush_operator_leader == 1")  # that alert's query has data by design
    queries.add('kvpush_router_engines{role="decode"}')  # its own label, and not its pod's

    with prometheus(prometheus_program, kubectl, tmp_path) as has_data:

        def all_have_data():
            assert ask(shared_url, "first") == 200
            queries.difference_update([query for query in queries if has_data(query)])
            print(queries)
            return not queries

        wait_until(all_have_data, "data for every query", 90, interval=1)
    assert not client.Scrape(shared_url).values_of("kvpush_router_tenant_tokens_total", "tenant")  # with no token


def test_a_key_is_rotated_with_no_restart_and_routers_that_cannot_serve_leave_the_shared_service(kubectl, shared_url):
    routers = deploy.pod_urls(kubectl, "smol", "router")

    def all_answer(key, status):
        return all(ask(url, key) == status for url in routers.values())

    def ready_routers():
        (each,) = kubectl.items("endpointslices", "kubernetes.io/service-name=qwen")
        return sum(endpoint["conditions"]["ready"] for endpoint in each["endpoints"])

    set_keys(kubectl, search="first\nsecond\n")
    wait_until(lambda: all_answer("second", 200), "the new key", 120)
    assert all_answer("first", 200) and ready_routers() == 2
    kubectl("delete", "secret", "teams")
    kubectl("annotate", "pods", "--selector", ROUTERS, "--overwrite", "nudge=deleted")
    wait_until(lambda: not ready_routers(), "the routers to leave the Service", 120)
    assert all_answer("first", 401) and all_answer("", 401)
    wait_until(lambda: "no API key" in str(conditions(kubectl.get("di", "smol"))), "the status to say why")
    set_keys(kubectl, search="second")
    wait_until(lambda: ready_routers() == 2, "the routers to come back", 120)
    pods = kubectl.items("pods", ROUTERS)
    assert [
        pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods if pod["metadata"]["name"] in routers
    ] == [0, 0]
