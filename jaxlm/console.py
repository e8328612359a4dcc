"""Logs, progress bars and text formatting. Logs and bars go to stderr, so that stdout holds only results."""

import contextlib
import io
import logging
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import rich.progress
import rich.table
from rich.console import Console

from jaxlm import notebook

T = TypeVar("T")

console = Console(
    stderr=not notebook.IS_KERNEL,  # a notebook shows stderr in red
    force_jupyter=False,
    force_terminal=False if notebook.WRITES_TO_CELL else None,
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
)
LOGGERS = (logging.getLogger("jaxlm"), logging.getLogger("bridge"))

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all of them but tab and newline


def show_logs() -> None:
    """Sends jaxlm's log to stderr, where it is printed above any progress bar."""
    for logger in LOGGERS:
        if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
            logger.addHandler(_ConsoleHandler())
            logger.setLevel(logging.INFO)
            logger.propagate = False


@contextlib.contextmanager
def only_warnings() -> Iterator[None]:
    """Hides jaxlm's ordinary log while a `with` block runs."""
    levels = [logger.level for logger in LOGGERS]
    for logger in LOGGERS:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, level in zip(LOGGERS, levels, strict=True):
            logger.setLevel(level)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_bar", False):  # a progress bar already shows this record
            return
        text = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            console.print(f"{record.levelname.capitalize()}: {text}", style="yellow")
        else:
            console.print(text)


def busy(activity: str) -> contextlib.AbstractContextManager:
    """Shows a spinner on a terminal while a `with` block runs. It is for work whose progress cannot be measured."""
    return console.status(activity) if console.is_terminal else contextlib.nullcontext()


def track(items: Sequence[T], activity: str) -> Iterable[T]:
    """Yields the items, and shows a progress bar if stderr is a terminal."""
    with make_bar() as bar:
        yield from bar.track(items, description=printable(activity))


def make_bar() -> rich.progress.Progress:
    """Returns a progress bar that shows only on a terminal.

    A task's description is shown as it is, not as rich's markup, so pass it through `printable` first.
    """
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file or a model cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def command(*arguments: object) -> str:
    """Returns a jaxlm command line that the user can paste, even if the virtual environment is not activated."""
    program = ["jaxlm"] if shutil.which("jaxlm") else [sys.executable, "-m", "jaxlm"]
    return shlex.join([*program, *map(str, arguments)])


def listing(rows: Mapping[str, str]) -> str:
    """Formats labels and their values as indented lines, with the values aligned."""
    return "\n".join(f"  {label:<12} {value}" for label, value in rows.items())


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right_align: bool = False) -> str:
    """Formats a table as plain text that never wraps. `right_align` applies to every column but the first."""
    table = rich.table.Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if right_align:
        for column in table.columns[1:]:
            column.justify = "right"
    text = io.StringIO()
    plain = Console(
        file=text, width=100_000, color_system=None, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    plain.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def abridge(names: Sequence[str], most: int = 4) -> str:
    """Joins the first few names, as in "a, b, c, d and 3 more"."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def duration(seconds: float) -> str:
    """Formats a time in the largest unit of which it has at least two, as in "90 s" or "2.5 hours"."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
