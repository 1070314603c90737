"""Official vLLM and NIXL as processes. Each module starts the engines that its tests share."""

import pytest

from tests.support.stacks import stack_for


@pytest.fixture(scope="module")
def stack(request):
    with stack_for(request) as stack:
        yield stack
