"""The operator's own failures, and those of its way to the API server."""

import signal

import pytest

from kvpush_lab.client import try_json
from kvpush_lab.operator_process import OperatorProcess
from kvpush_lab.processes import wait_until
from tests.support.api_proxy import ApiProxy
from tests.support.cluster_state import CHILDREN, PATIENCE_SECONDS, engine_uids, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import pretend_resource


@pytest.fixture
def proxy(operator):
    with ApiProxy(operator.api_server, operator.ca_file).running() as proxy:
        operator.restart(kubeconfig=operator.log_in(proxy.url))
        wait_until(operator.leads, "the operator to lead")
        yield proxy
        operator.restart()


def scale_and_see_it_done(kubectl, eventually, replicas):
    kubectl.apply(pretend_resource(decode={"replicas": replicas}))
    eventually(lambda: reason(kubectl, "Progressing") == "UpToDate", PretendKubelet(kubectl))
    assert len(engine_uids(kubectl)) == 1 + replicas


def test_killed_in_the_middle_of_a_rollout_again_and_again_it_converges(kubectl, eventually, operator, proxy):
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    kubelet, kills = PretendKubelet(kubectl), 0
    proxy.after_write = lambda: "statefulsets" in proxy.writes[-1] and kills < 4 and operator.daemon.signal(9)
    kubectl.apply(pretend_resource(engine={"image": "vllm:next"}))

    def rolled_out():
        nonlocal kills
        kubelet.step()
        if operator.daemon.process.poll() is not None:
            kills += 1
            operator.start(kubeconfig=operator.log_in(proxy.url))
        return reason(kubectl, "Progressing") == "UpToDate" and len(kubectl.items("statefulsets")) == 2

    wait_until(rolled_out, "the rollout", PATIENCE_SECONDS)
    assert kills == 4


@pytest.mark.parametrize("fault", ["down", 429])
def test_it_outlasts_an_api_server_that_fails_for_longer_than_its_lease(kubectl, eventually, operator, proxy, fault):
    scale_and_see_it_done(kubectl, eventually, 1)
    proxy.fail(fault)
    kubectl("delete", "service", "qwen")  # which no watch of the operator's sees happen
    eventually(lambda: proxy.refused > 60 and not operator.leads())
    assert try_json(f"{operator.url}/health")
    proxy.fail(None)
    eventually(lambda: kubectl.get("service", "qwen"))
    scale_and_see_it_done(kubectl, eventually, 2)


def test_it_replaces_watches_that_have_gone_silent(kubectl, eventually, proxy):
    scale_and_see_it_done(kubectl, eventually, 1)
    proxy.silence_open_watches()
    scale_and_see_it_done(kubectl, eventually, 2)


def test_it_takes_up_a_new_token_when_the_old_one_is_refused(admin, kubectl, eventually, operator, proxy):
    home = admin.within("kvpush-system")
    home("create", "secret", "generic", "revocable")
    old = operator.log_in(proxy.url, "--bound-object-kind=Secret", "--bound-object-name=revocable")
    copy = type(admin)(old.with_name("revoked"))
    copy.kubeconfig.write_text(old.read_text().replace(proxy.url, operator.api_server))
    operator.restart(kubeconfig=old)
    scale_and_see_it_done(kubectl, eventually, 1)
    operator.log_in(proxy.url)
    home("delete", "secret", "revocable")
    eventually(lambda: not copy.succeeds("get", "di"))
    proxy.fail(None)  # so that the watches have to log in too
    scale_and_see_it_done(kubectl, eventually, 2)


def test_a_standby_takes_over_and_a_deposed_leader_writes_nothing(admin, kubectl, eventually, operator, proxy):
    scale_and_see_it_done(kubectl, eventually, 1)
    standby = OperatorProcess(admin, "standby").start("--image=kvpush:other")  # so the two disagree on the routers
    try:
        eventually(lambda: try_json(f"{standby.url}/health"))
        assert not standby.leads()
        operator.daemon.signal(signal.SIGSTOP)
        eventually(lambda: standby.leads())
        proxy.writes.clear()
        scale_and_see_it_done(kubectl, eventually, 2)
        operator.daemon.signal(signal.SIGCONT)
        scale_and_see_it_done(kubectl, eventually, 1)
        assert (operator.leads(), proxy.writes) == (False, [])

        standby.daemon.signal(signal.SIGTERM)
        assert standby.daemon.process.wait(30) == 0
        assert admin.within("kvpush-system").get("lease", "kvpush-operator")["spec"].get("holderIdentity") != "standby"
        eventually(lambda: operator.leads())
    finally:
        standby.daemon.kill()


def test_with_the_operator_down_a_resource_can_be_deleted(kubectl, eventually, operator):
    scale_and_see_it_done(kubectl, eventually, 1)
    operator.daemon.kill()
    try:
        kubectl("delete", "di", "qwen", "--timeout=10s")
        wait_until(lambda: not kubectl.items(CHILDREN, "kvpush.io/instance"), "the children to go", PATIENCE_SECONDS)
    finally:
        operator.start()
