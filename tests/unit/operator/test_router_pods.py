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
