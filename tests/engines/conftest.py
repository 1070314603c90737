"""Official vLLM and NIXL as processes. Each module starts the engines that its tests share."""

import pytest

from kvpush_lab.fetch.engine import fetch_engine
from kvpush_lab.stack import process_stack
from tests.support.tiers import tier


@pytest.fixture(scope="module")
def stack(request):
    with tier():
        fetch_engine()
    failed_before = request.session.testsfailed
    with process_stack() as stack:
        yield stack
        stack.keep_logs = request.session.testsfailed > failed_before
