"""train.log. An entry starts with the time, and one about a step goes on with `step N`."""

import contextlib
import logging.handlers
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from jaxlm.console import LOGGERS, printable
from jaxlm.files import write_bytes

_STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


@contextlib.contextmanager
def hold_log() -> Iterator[Callable[[Path], None]]:
    """Holds the log from the start of a command. Call what this yields with a file, once that may be written."""
    held = logging.handlers.MemoryHandler(capacity=0)
    with contextlib.ExitStack() as stack:

        def write_to(file: Path) -> None:
            held.setTarget(_Appender(stack.enter_context(file.open("ab", buffering=0))))
            held.flush()

        for logger in LOGGERS:
            logger.addHandler(held)
            stack.callback(logger.removeHandler, held)
        yield write_to


def begin_log(file: Path, opening: str) -> None:
    write_bytes(file, (printable(opening) + "\n\n").encode(errors="replace"))


def rewind_log(file: Path, step: int) -> None:
    """Drops the entries about later steps, and a line that a kill has cut short."""
    whole = file.read_bytes().rpartition(b"\n")[0].decode(errors="replace") + "\n"
    entries = re.split(f"(?m)^(?={_STAMP})", whole)
    about = (re.match(rf"{_STAMP}step (\d+)", entry) for entry in entries)
    kept = (entry for entry, found in zip(entries, about, strict=True) if not found or int(found[1]) <= step)
    write_bytes(file, "".join(kept).encode())


class _Appender(logging.Handler):
    """The file stays open, so that a folder which takes the run's place gets none of its lines."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        stamp = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        # A full disk ends the run through its metrics or its checkpoint, and the message about that must get out.
        with contextlib.suppress(OSError, ValueError):
            self._file.write(f"{stamp} {printable(record.getMessage())}\n".encode(errors="replace"))
