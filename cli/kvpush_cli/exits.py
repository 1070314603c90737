"""Prints errors and warnings. They may quote a user's file, so what a terminal would act on is escaped."""

import sys
from typing import NoReturn


class CommandError(Exception):
    """A command cannot go on, for a cause that its text tells the user."""


class NoSuchResource(CommandError):
    def __init__(self, name: str, namespace: str) -> None:
        super().__init__(f"there is no DisaggregatedInference {name!r} in namespace {namespace!r}")


def explain(error: Exception) -> str:
    """Only a timeout has no text."""
    return str(error) or "the API server did not answer"


def warn(*lines: str) -> None:
    _print("warning", lines)


def fail(*lines: str) -> NoReturn:
    _print("error", lines)
    raise SystemExit(1)


def _print(level: str, lines: tuple[str, ...]) -> None:
    for line in lines:
        print(f"{level}: {''.join(c if c.isprintable() else repr(c)[1:-1] for c in line)}", file=sys.stderr)
