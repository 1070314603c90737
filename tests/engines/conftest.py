"""Official vLLM and NIXL as processes. Each module starts the engines that its tests share."""

import pytest

from tests.support.stacks import stack_for


def pytest_collection_modifyitems(config, items):
    """Leaves out the combinations of parameters that a module's `repeats_another` names."""
    repeats = [
        item
        for item in items
        if hasattr(item.module, "repeats_another") and item.module.repeats_another(item.callspec.params)
    ]
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]


@pytest.fixture(scope="module")
def stack(request):
    with stack_for(request) as stack:
        yield stack
