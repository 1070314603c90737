from tests.support.resources import children, resource


def router_arguments(**router):
    (deployment,) = (child for child in children(resource(router=router)) if child["kind"] == "Deployment")
    return set(deployment["spec"]["template"]["spec"]["containers"][0]["args"])


def test_streams_are_resumed_unless_the_resource_says_otherwise():
    assert router_arguments(resumeStreams=False) - router_arguments() == {"--no-resume-streams"}


def test_objectives_reach_the_routers_and_restart_no_engine():
    aims = {"timeToFirstTokenMilliseconds": 2000, "timePerOutputTokenMilliseconds": 40}
    plain, aimed = children(resource()), children(resource(objectives=aims))
    (changed,) = (each for each in aimed if each not in plain)
    arguments = changed["spec"]["template"]["spec"]["containers"][0]["args"]
    assert {"--ttft-objective-ms=2000", "--tpot-objective-ms=40"} <= set(arguments)


def test_keys_are_mounted_and_never_in_a_variable_so_that_an_old_one_can_be_revoked():
    router = {"apiKeySecretRef": {"name": "api", "key": "k"}, "tenantKeysSecretRef": {"name": "teams"}}
    router |= {"tenants": [{"name": "search", "weight": 3}], "isolateTenantCaches": True}
    (changed,) = (each for each in children(resource(router=router)) if each not in children(resource()))
    pod = changed["spec"]["template"]["spec"]
    assert [volume["secret"]["secretName"] for volume in pod["volumes"]] == ["api", "teams"]
    assert "secretKeyRef" not in str(pod) and "subPath" not in str(pod)  # the kubelet updates neither
    assert {"--tenant-weight=search=3", "--isolate-tenant-caches"} <= router_arguments(**router)


def test_an_empty_list_of_origins_overrules_the_engines():
    assert router_arguments(cors={"allowedOrigins": []}) - router_arguments() == {"--allowed-origin="}
