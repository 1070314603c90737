"""Logs one JSON object a line, so that no text from a user can forge an entry."""

import json
import logging
from datetime import UTC, datetime

_STANDARD_FIELDS = {*logging.makeLogRecord({}).__dict__, "message", "asctime"}
_PLAIN_TYPES = (str, int, float)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        entry |= {
            name: value
            for name, value in record.__dict__.items()
            if name not in _STANDARD_FIELDS and isinstance(value, _PLAIN_TYPES)
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def describe_error(error: BaseException) -> str:
    """Use this and not `repr`, which for aiohttp's errors holds the request's headers, and so its credentials."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def configure_logging(level: str) -> None:
    # No entry shows its source line, thread or process. These switches are from Python's guide to quicker logging.
    logging._srcfile, logging.logThreads, logging.logProcesses, logging.logMultiprocessing = None, False, False, False
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    # Libraries get no debug level, at which some of them log bodies and headers.
    logging.basicConfig(level="INFO" if level == "debug" else level.upper(), handlers=[handler], force=True)
    for package in ("kvpush_common", "kvpush_operator", "kvpush_router"):
        logging.getLogger(package).setLevel(level.upper())
