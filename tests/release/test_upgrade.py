"""On a real control plane, a release's chart and operator are replaced by today's, under resources that it made."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from kvpush_common.plan import read_plan
from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.cluster import layout
from kvpush_lab.cluster.control_plane import control_plane
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.conda import fetch_kubernetes
from kvpush_lab.operator_process import OperatorProcess
from kvpush_lab.processes import wait_until
from kvpush_lab.releases import RELEASES
from kvpush_operator.api.resource import read_inference
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE
from kvpush_operator.revisions import pairing_key, revision
from tests.support.cluster_state import PATIENCE_SECONDS, engine_uids, reason
from tests.support.pretend_nodes import PretendKubelet, add_nodes
from tests.support.resources import conditions, resource
from tests.support.tiers import tier

OLD_IMAGE, NEW_IMAGE = "kvpush:released", "kvpush:today"
SERVING = resource(decode={"replicas": 2})
NOW_REFUSED = resource(prefill={"args": ["--enable-auto-tool-choice"]}, decode={"replicas": 2})  # but not at first


def examples_of(tree):
    """Their engines get no nodes, and nothing starts their routers."""
    texts = (file.read_text() for file in sorted((tree.root / "examples").rglob("*.yaml")))
    found = [each for text in texts for each in yaml.safe_load_all(text) if each.get("kind") == SERVING["kind"]]
    nowhere = {"placement": {"zone": "nowhere"}}
    return [
        each | {"metadata": {"name": f"example-{n}"}, "spec": each["spec"] | nowhere} for n, each in enumerate(found)
    ]


def state_of(kubectl):
    def by_name(kind):
        return {each["metadata"]["name"]: each for each in kubectl.items(kind)}

    return SimpleNamespace(
        resources=by_name("di"),
        stateful_sets=by_name("statefulsets"),
        engines=engine_uids(kubectl),
        plan=read_plan(kubectl.get("configmap", "qwen-pairing")),
    )


def router_images(kubectl):
    return [each["spec"]["template"]["spec"]["containers"][0]["image"] for each in kubectl.items("deployments")]


@pytest.fixture(scope="module")
def upgrade(released, tmp_path_factory):
    with tier():
        fetch_kubernetes()
    with control_plane(tmp_path_factory.mktemp("control-plane")) as admin:
        add_nodes(admin, [replace(node, cpus=1000, memory_mib=2**22) for node in layout.NODES])  # for all routers
        chart = ["kvpush", str(released.root / "charts" / "kvpush"), "--set=image.repository=kvpush"]
        admin.within(DEFAULT_NAMESPACE).helm("install", *chart, "--create-namespace")
        admin("wait", "--for=condition=Established", "crd", "--all")
        kubectl, operator = admin.within("default"), OperatorProcess(admin)

        def until(condition, starts=lambda pod: True):
            def check():
                PretendKubelet(kubectl, starts, selector="kvpush.io/instance in (qwen,rolling)").step()
                return condition()

            wait_until(check, "the operator", PATIENCE_SECONDS, [operator.daemon])

        operator.variables = released.variables | {"KVPUSH_IMAGE": OLD_IMAGE}
        operator.start()
        try:
            serving = NOW_REFUSED if released.is_first_release else SERVING
            manifests = [serving, resource("rolling", decode={"replicas": 2}), *examples_of(released)]
            kubectl.apply(*manifests)
            until(lambda: all(reason(kubectl, "Progressing", name) == "UpToDate" for name in ("qwen", "rolling")))
            until(lambda: all(conditions(each) for each in kubectl.items("di")))
            until(lambda: kubectl.get("di", "qwen")["status"].get("pairing", {}).get("active") == 2)
            # One resource is caught in the middle of a rollout, with a new engine that has yet to start.
            kubectl.apply(resource("rolling", decode={"replicas": 2, "args": ["--max-num-seqs=7"]}))
            old_pods, rolling_decodes = engine_uids(kubectl), "kvpush.io/instance=rolling,kvpush.io/role=decode"
            until(lambda: engine_uids(kubectl, rolling_decodes) - old_pods, starts=lambda pod: False)
            before = state_of(kubectl)

            operator.daemon.kill()
            deploy.install_chart(admin)
            operator.variables = {"KVPUSH_IMAGE": NEW_IMAGE}
            operator.start()

            def is_router(pod):
                return pod["metadata"]["labels"]["kvpush.io/role"] == "router"

            until(lambda: router_images(kubectl) == [NEW_IMAGE] * len(manifests), is_router)

            # The first release's engines are rolled, so their successors must start too.
            def starts(pod):
                return is_router(pod) or (released.is_first_release and pod["metadata"]["name"].startswith("qwen-"))

            until(lambda: all("operatorLease" in each["status"] for each in kubectl.items("di")), starts)
            until(lambda: reason(kubectl, "Progressing") == "UpToDate", starts)
            yield SimpleNamespace(before=before, after=state_of(kubectl), kubectl=kubectl, until=until)
        finally:
            operator.daemon.kill()


def test_no_engine_restarts_unless_it_gives_wrong_tokens(upgrade, released):
    assert len(upgrade.before.engines) >= 6
    notices = [each["reason"] for each in upgrade.after.resources["qwen"]["status"].get("notices", ())]
    if released.is_first_release:
        assert not upgrade.before.engines & engine_uids(upgrade.kubectl, "kvpush.io/instance=qwen")
        assert notices == []
    else:
        assert upgrade.before.engines <= upgrade.after.engines
        assert notices == ["ConnectorOutOfDate"]


def test_every_resource_is_read_whole_and_keeps_its_hashes(upgrade):
    assert len(upgrade.before.resources) >= 10
    for name, before in upgrade.before.resources.items():
        after = upgrade.after.resources[name]
        # The API server shows the default of each field that has been added since.
        recovery = {"lostNodeSeconds": 60, "stuckPodSeconds": 600, "quarantineSeconds": 300}
        router = {"resumeStreams": True, "isolateTenantCaches": True, "drainTimeoutSeconds": 1800, "roles": "Flexible"}
        added = {"router": router | before["spec"]["router"], "recovery": recovery | before["spec"].get("recovery", {})}
        added["rollout"] = before["spec"]["rollout"] | {"paused": False}
        for role in ("prefill", "decode"):
            sizes = {"pipeline": 1, "data": 1, "expert": False} | before["spec"][role]["parallelism"]
            added[role] = before["spec"][role] | {"parallelism": sizes}
            added[role].setdefault("hardware", {"gpusPerNode": 8})
        assert after["spec"] == before["spec"] | added
        assert conditions(after)["Degraded"]["reason"] not in ("InvalidSpec", "ChildRefused", "NameTaken")
        spec = read_inference(after, is_stored=True).spec
        assert pairing_key(spec) == before["status"]["pairingKey"]
        assert all(revision(spec, role) == before["status"][role]["revision"] for role in Role)
    ready_before, ready_after = (
        conditions(each.resources["qwen"])["Ready"] for each in (upgrade.before, upgrade.after)
    )
    assert (ready_after, ready_after["status"]) == (ready_before, "True")  # with its time, so it never lapsed


def test_every_stateful_set_is_kept_or_replaced_with_its_connector(upgrade, released):
    """With the same pod template too, since an engine that restarts later runs that with its old connector."""
    before, after = (
        {name: (each["metadata"]["uid"], each["spec"]) for name, each in state.stateful_sets.items()}
        for state in (upgrade.before, upgrade.after)
    )
    images = {name: spec["template"]["spec"]["initContainers"][0]["image"] for name, (_, spec) in after.items()}
    assert images == {name: OLD_IMAGE if name in before else NEW_IMAGE for name in after}
    assert (after == before) != released.is_first_release


def test_routers_get_the_internal_key_at_once(upgrade):
    assert all("kvpush-internal-keys" in str(each["spec"]) for each in upgrade.kubectl.items("deployments"))


def test_the_plan_is_carried_on(upgrade, released):
    assert len(upgrade.before.plan.pairs()) == 2
    if released.is_first_release:  # whose engines have all been replaced
        assert upgrade.after.plan.version > upgrade.before.plan.version
        return
    assert upgrade.after.plan == upgrade.before.plan
    upgrade.kubectl.patch("di", "qwen", {"spec": {"pairing": {"policy": "Uniform"}}})
    upgrade.until(lambda: state_of(upgrade.kubectl).plan.policy == "Uniform")
    assert state_of(upgrade.kubectl).plan.version == upgrade.before.plan.version


def test_a_rollout_that_the_release_began_is_finished(upgrade):
    assert conditions(upgrade.after.resources["rolling"])["Progressing"]["reason"] == "RollingOut"
    upgrade.until(lambda: reason(upgrade.kubectl, "Progressing", "rolling") == "UpToDate")


def test_a_new_revision_keeps_the_connector_that_its_peers_have(upgrade, released):
    def templates():
        sets = upgrade.kubectl.items("statefulsets", "kvpush.io/instance=rolling,kvpush.io/role=prefill")
        return [str(each["spec"]["template"]) for each in sets]

    upgrade.kubectl.patch("di", "rolling", {"spec": {"prefill": {"args": ["--max-num-seqs=9"]}}})
    upgrade.until(lambda: any("--max-num-seqs=9" in each for each in templates()))
    is_new = released.is_first_release  # since its peers have been rolled
    assert all((NEW_IMAGE in each, "kvpush-internal-keys" in each) == (is_new, is_new) for each in templates())


@pytest.mark.parametrize("released", RELEASES[:1], indirect=True)
def test_a_flag_that_is_now_refused_blocks_only_an_edit_of_the_args(upgrade):
    upgrade.kubectl.patch("di", "qwen", {"spec": {"router": {"replicas": 3}}})
    with pytest.raises(LabError, match="must agree on --enable-auto-tool-choice"):
        upgrade.kubectl.patch("di", "qwen", {"spec": {"decode": {"args": ["--max-num-seqs=7"]}}})
