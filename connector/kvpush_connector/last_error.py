"""Leaves the cause of a crash as the container's termination message.

Kubernetes would otherwise take the end of the log, where vLLM says only "see root cause above".
"""

import contextlib
import logging
from pathlib import Path

from kvpush_connector.vllm_adapter.server import FATAL_LOGGERS, FATAL_MESSAGES

TERMINATION_LOG = Path("/dev/termination-log")
MOST_CHARACTERS = 2000


def leave_termination_message(message: str) -> None:
    """Keeps only the first message, which is the cause: each process's failure makes others fail too."""
    with contextlib.suppress(OSError):  # outside Kubernetes there is no such file
        if not TERMINATION_LOG.stat().st_size:
            TERMINATION_LOG.write_text(message[:MOST_CHARACTERS])


def _keep_first_fatal_error(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    if error and any(words in str(record.msg) for words in FATAL_MESSAGES):
        leave_termination_message(f"{type(error).__name__}: {' '.join(str(error).split())}")
    return True


def keep_fatal_errors() -> None:
    # A filter, since vLLM configures logging after it loads plugins, and that removes its loggers' handlers.
    for name in FATAL_LOGGERS:
        logging.getLogger(name).addFilter(_keep_first_fatal_error)
