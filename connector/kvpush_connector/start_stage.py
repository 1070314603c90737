"""Notes how far an engine has got with its start, in a file that all of the container's processes share."""

import contextlib
import logging
import os
import threading
from pathlib import Path

import msgspec

from kvpush_connector.contract import Stage
from kvpush_connector.vllm_adapter.server import KV_CACHE_LOGGERS, KV_CACHE_MESSAGE, LOADED_LOGGERS, LOADED_MESSAGE

FILE_VARIABLE = "KVPUSH_STAGE_FILE"
NOTE_BYTES = 512  # each note is padded to this, so that one write replaces all of the last


class Note(msgspec.Struct, frozen=True):
    stage: Stage = Stage.WEIGHTS
    percent: int | None = None
    download: tuple[str, str] | None = None  # the repository and commit, while vLLM gets those from the hub


def make_shared_file() -> None:
    """Call it in the launcher. The file is in memory, and lasts as long as that process."""
    os.environ[FILE_VARIABLE] = f"/proc/{os.getpid()}/fd/{os.memfd_create('kvpush-stage')}"


def write_note(note: Note) -> None:
    with contextlib.suppress(KeyError, OSError), Path(os.environ[FILE_VARIABLE]).open("r+b", buffering=0) as file:
        file.write(msgspec.json.encode(note).ljust(NOTE_BYTES))


def read_note() -> Note:
    try:
        return msgspec.json.decode(Path(os.environ[FILE_VARIABLE]).read_bytes(), type=Note)
    except (KeyError, OSError, msgspec.DecodeError):
        return Note()


class WeightsProgress:
    """Counts the bytes of the weights that several threads have copied or hashed."""

    def __init__(self, total_bytes: int) -> None:
        self._total, self._done, self._lock = max(1, total_bytes), 0, threading.Lock()
        self._percent: int | None = None

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count
            if (percent := 100 * self._done // self._total) != self._percent:
                self._percent = percent
                write_note(Note(percent=min(100, percent)))


def follow_vllms_log() -> None:
    """vLLM says only in its log that the weights are loaded, and then that it has compiled and sized its cache."""

    def note_at(words: str, stage: Stage, loggers: tuple[str, ...]) -> None:
        def look(record: logging.LogRecord) -> bool:
            if words in str(record.msg):
                write_note(Note(stage))
            return True

        for name in loggers:
            logging.getLogger(name).addFilter(look)

    note_at(LOADED_MESSAGE, Stage.COMPILING, LOADED_LOGGERS)
    note_at(KV_CACHE_MESSAGE, Stage.WARMING, KV_CACHE_LOGGERS)
