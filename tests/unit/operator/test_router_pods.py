from tests.support.resources import children, resource


def router_arguments(**router):
    (deployment,) = (child for child in children(resource(router=router)) if child["kind"] == "Deployment")
    return set(deployment["spec"]["template"]["spec"]["containers"][0]["args"])


def test_streams_are_resumed_unless_the_resource_says_otherwise():
    assert router_arguments(resumeStreams=False) - router_arguments() == {"--no-resume-streams"}
