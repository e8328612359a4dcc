"""Logs and progress bars. They go to stderr, so that stdout holds results alone."""

import contextlib
import io
import logging
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import rich.progress
import rich.table
from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
LOGGERS = (logging.getLogger("jaxlm"), logging.getLogger("bridge"))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_bar", False):  # a progress bar shows it already
            return
        warning = record.levelno >= logging.WARNING
        text = (f"{record.levelname.capitalize()}: " if warning else "") + printable(record.getMessage())
        console.print(text, style="yellow" if warning else None)


def show_logs() -> None:
    """Prints jaxlm's log above any progress bar."""
    for logger in LOGGERS:
        if not any(isinstance(handler, _Handler) for handler in logger.handlers):
            logger.addHandler(_Handler())
            logger.setLevel(logging.INFO)
            logger.propagate = False


def busy(activity: str) -> contextlib.AbstractContextManager:
    """A spinner on a terminal, for work that has no measure of progress."""
    return console.status(activity) if console.is_terminal else contextlib.nullcontext()


def printable(text: str) -> str:
    """Spells out control characters, so that no text from a file or a model can drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def command(*arguments: object) -> str:
    """A jaxlm command that can be pasted into this shell, whether or not its environment is activated."""
    program = ["jaxlm"] if shutil.which("jaxlm") else [sys.executable, "-m", "jaxlm"]
    return shlex.join([*program, *map(str, arguments)])


def listing(rows: Mapping[str, str]) -> str:
    return "\n".join(f"  {label:<12} {value}" for label, value in rows.items())


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right_align: bool = False) -> str:
    """A table as plain text, which is never wrapped. With `right_align`, all columns but the first hold numbers."""
    table = rich.table.Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if right_align:
        for column in table.columns[1:]:
            column.justify = "right"
    text = io.StringIO()
    Console(file=text, width=100_000, color_system=None, markup=False, highlight=False, emoji=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def abridge(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def track(items: Sequence[T], activity: str) -> Iterable[T]:
    """With a progress bar on a terminal."""
    with make_bar() as bar:
        yield from bar.track(items, description=printable(activity))


def make_bar() -> rich.progress.Progress:
    """It shows only on a terminal. A task's description is text and not markup, and must be `printable`."""
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
