import signal
from contextlib import contextmanager

from kvpush_lab.fetch.engine import fetch_engine
from kvpush_lab.stack import process_stack
from tests.support.tiers import tier


@contextmanager
def stack_for(request, backend=None):
    """Its logs are kept if a test fails meanwhile."""
    with tier():
        fetch_engine()
    failed_before = request.session.testsfailed
    with process_stack(backend) as stack:
        yield stack
        stack.keep_logs = request.session.testsfailed > failed_before


@contextmanager
def frozen(engine):
    engine.daemon.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        engine.daemon.signal(signal.SIGCONT)
