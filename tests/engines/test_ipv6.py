"""Engines that are given an IPv6 pod address, in a network namespace of the test's own."""

import pytest

from kvpush_connector.contract import Role
from kvpush_lab.cluster.lifecycle import private_network
from kvpush_lab.engines import Model
from tests.support.asking import complete, fresh_prompt, identity, unsplit
from tests.support.tiers import tier

ADDRESS = "fd00::7"


@pytest.fixture
def pod_network(stack):  # which must fetch what it needs first
    with tier(), private_network(ADDRESS):
        yield


@pytest.mark.qualify
def test_engines_with_an_ipv6_address_serve_a_split_request(stack, pod_network):
    stack.pod_address = ADDRESS
    prefill, _ = (stack.start_engine(role, Model.PACED_LONG) for role in Role)
    stack.wait_for_engines()
    assert (prefill.url.startswith(f"http://[{ADDRESS}]:"), identity(prefill)["side_channel_host"]) == (True, ADDRESS)
    prompt = fresh_prompt(3000)
    assert complete(stack.start_router("--roles=Fixed").url, prompt, stream=True) == (
        unsplit(prefill.url, prompt),
        "split",
    )
