"""train.log. An entry starts with the time, and one about a step goes on with `step N`.

Shows the steps as they finish: on a bar in a terminal, and as lines in the log.

What each invocation of a run was made with.
"""

import contextlib
import datetime
import importlib.metadata
import logging
import logging.handlers
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self, SupportsFloat

import rich.progress

from jaxlm.console import LOGGERS, console, duration, printable
from jaxlm.files import write_bytes
from jaxlm.parallel.hosts import is_leader
from jaxlm.runs.progress import Progress
from jaxlm.urls import hide_secrets

log = logging.getLogger(__name__)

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


_NOT_LISTED = ("train/loss", "train/grad_norm")
_LONGEST_SILENCE = 30  # seconds, where there is no bar


class StepBar(contextlib.AbstractContextManager):
    def __init__(self, done: int, total: int) -> None:
        self._total, self._spoke = total, time.perf_counter()
        self._bar = rich.progress.Progress(  # it redraws from a thread of its own, so it ticks inside a slow step
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=console,
            disable=not (console.is_terminal and is_leader()),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("train", total=total, completed=done, status="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show_activity(self, activity: str) -> None:
        self._bar.update(self._task, description=printable(activity))

    def show_step(
        self, progress: Progress, lr: float, metrics: Mapping[str, SupportsFloat], speed: float, left: float, due: bool
    ) -> None:
        """`speed` is in tokens a second, and `left` in seconds. A line is logged if it is `due`, or after a silence."""
        loss, pace = float(metrics["train/loss"]), f"{speed:,.0f} tokens/s  ETA {duration(left)}"
        self._bar.update(self._task, completed=progress.step, status=f"loss {loss:.4f}  {pace}")
        if not (due or (self._bar.disable and time.perf_counter() - self._spoke > _LONGEST_SILENCE)):
            return
        listed = [name for name in metrics if name.startswith("train/") and name not in _NOT_LISTED]
        parts = [
            f"step {progress.step}/{self._total}",
            f"loss {loss:.4f}",
            f"smoothed {progress.smoothed_loss or loss:.4f}",
            *(f"{name.removeprefix('train/')} {float(metrics[name]):.4g}" for name in listed),
            f"lr {lr:.2e}",
            pace,
        ]
        log.info("%s", "  ".join(parts), extra={"on_bar": not self._bar.disable})
        self._spoke = time.perf_counter()


_PACKAGES = (
    "jaxlm", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "optax", "orbax-checkpoint",
    "grain", "numpy", "datasets", "tokenizers", "transformers",
)  # fmt: skip
_SLURM = ("JOB_ID", "JOB_NAME", "JOB_NODELIST", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT", "CLUSTER_NAME")


def launch(step: int) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    checkout = Path(__file__).parents[2]
    return {
        "step": step,
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(map(hide_secrets, sys.orig_argv)),
        "directory": str(Path.cwd()),
        "host": platform.node(),
        "commit": _commit(Path.cwd()),
        "jaxlm_commit": _commit(checkout) if (checkout / ".git").exists() else None,
        "slurm": {name.lower(): os.environ[f"SLURM_{name}"] for name in _SLURM if os.environ.get(f"SLURM_{name}")},
        "versions": versions,
    }


def _commit(folder: Path) -> str | None:
    """The commit of the repository around a folder, with `-dirty` if tracked files differ from it."""
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
