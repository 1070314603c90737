"""Prints errors and warnings. They may quote a user's file, so what a terminal would act on is escaped."""

import sys
from typing import NoReturn


def warn(*lines: str) -> None:
    _print("warning", lines)


def fail(*lines: str) -> NoReturn:
    _print("error", lines)
    raise SystemExit(1)


def _print(level: str, lines: tuple[str, ...]) -> None:
    for line in lines:
        print(f"{level}: {''.join(c if c.isprintable() else repr(c)[1:-1] for c in line)}", file=sys.stderr)
