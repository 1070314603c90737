"""Shows each step on standard error, which leaves standard output to results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

console = Console(stderr=True, highlight=False, soft_wrap=True)


@contextmanager
def step(title: str) -> Iterator[None]:
    began = time.monotonic()
    if console.is_terminal:
        columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True) as spinner:
            spinner.add_task(escape(title))
            yield
    else:
        console.print(f"… {escape(title)}")
        yield
    console.print(f"[green]✓[/] {escape(title)} [dim]({time.monotonic() - began:.0f} s)[/]")
