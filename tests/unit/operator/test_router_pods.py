from kvpush_connector.internal_key import InternalKey
from kvpush_operator.views.pods import Pod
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
    router |= {"tenants": [{"name": "search", "weight": 3}]}
    (changed,) = (each for each in children(resource(router=router)) if each not in children(resource()))
    pod = changed["spec"]["template"]["spec"]
    assert [volume["secret"]["secretName"] for volume in pod["volumes"]] == ["api", "teams"]
    assert "secretKeyRef" not in str(pod) and "subPath" not in str(pod)  # the kubelet updates neither
    assert "--tenant-weight=search=3" in router_arguments(**router)


def test_caches_are_shared_only_if_the_resource_says_so():
    assert router_arguments(isolateTenantCaches=False) - router_arguments() == {"--no-isolate-tenant-caches"}


def test_a_router_may_drain_for_half_an_hour_whatever_its_engines_may():
    (deployment,) = (each for each in children(resource()) if each["kind"] == "Deployment")
    assert "--drain-timeout=1800" in router_arguments()
    assert deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > 1800


def test_with_tls_the_service_leads_to_https_and_the_operator_and_the_probes_to_a_plain_port():
    made = {each["kind"]: each for each in children(resource(router={"tlsSecretRef": {"name": "cert"}}))}
    template = made["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports[made["Service"]["spec"]["ports"][0]["targetPort"]] == 8000
    assert ports[container["readinessProbe"]["httpGet"]["port"]] == 8001
    assert "--monitoring-port=8001" in container["args"]
    pod = {"metadata": template["metadata"] | {"name": "a"}, "spec": template["spec"], "status": {"podIP": "10.0.0.1"}}
    assert Pod.parse(pod).url == "http://10.0.0.1:8001"


def test_each_pod_mounts_only_its_own_resources_internal_key_and_no_manifest_holds_it():
    key = InternalKey("k" * 64)
    made = children(resource(), internal_key=key)
    pods = [each["spec"]["template"]["spec"] for each in made if each["kind"] in ("Deployment", "StatefulSet")]
    mounted = [volume["secret"]["items"] for pod in pods for volume in pod["volumes"] if "secret" in volume]
    assert mounted == [[{"key": "qwen", "path": "key"}]] * 3
    assert key.text not in str(made)


def test_an_empty_list_of_origins_overrules_the_engines():
    assert router_arguments(cors={"allowedOrigins": []}) - router_arguments() == {"--allowed-origin="}


def test_quotas_reach_the_routers():
    tenants = [{"name": "a", "tokensPerMinute": 9000}, {"name": "b", "maxConcurrentRequests": 4}]
    arguments = router_arguments(tenantKeysSecretRef={"name": "teams"}, tenants=tenants)
    quotas = {each for each in arguments if each.startswith(("--tenant-tokens", "--tenant-max"))}
    assert quotas == {"--tenant-tokens-per-minute=a=9000", "--tenant-max-concurrent-requests=b=4"}
