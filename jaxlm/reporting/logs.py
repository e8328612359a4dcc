"""A run's two logs: train.log for people, and launches.jsonl, which records how each invocation was started.

An entry in train.log begins with a timestamp. If it is about a step, `step N` comes next. `rewind_log` relies on that.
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxlm.console import LOGGERS, printable
from jaxlm.files import write_bytes
from jaxlm.urls import hide_secrets

_TIMESTAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
_RECORDED_PACKAGES = (
    "jaxlm", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "optax", "orbax-checkpoint",
    "grain", "numpy", "datasets", "tokenizers", "transformers",
)  # fmt: skip
_RECORDED_SLURM_VARIABLES = (
    "JOB_ID", "JOB_NAME", "JOB_NODELIST", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT", "CLUSTER_NAME",
)  # fmt: skip


@contextlib.contextmanager
def hold_log() -> Iterator[Callable[[Path], None]]:
    """Buffers the log in memory, because a command logs before it may write to the run folder.

    Yields a function `write_to(file)`, which appends the buffered entries and all later ones to that file.
    """
    buffer = logging.handlers.MemoryHandler(capacity=0)  # it keeps everything until it has a target, and then nothing
    with contextlib.ExitStack() as stack:

        def write_to(file: Path) -> None:
            stream = stack.enter_context(file.open("ab", buffering=0))
            buffer.setTarget(_LogFileHandler(stream))
            buffer.flush()

        for logger in LOGGERS:
            logger.addHandler(buffer)
            stack.callback(logger.removeHandler, buffer)
        yield write_to


def begin_log(file: Path, opening: str) -> None:
    """Starts a new train.log with this text."""
    write_bytes(file, (printable(opening) + "\n\n").encode(errors="replace"))


def rewind_log(file: Path, step: int) -> None:
    """Prepares train.log for a resume: drops the entries about later steps, and a last line that a kill cut short."""
    complete_lines = file.read_bytes().rpartition(b"\n")[0].decode(errors="replace") + "\n"
    kept = []
    for entry in re.split(f"(?m)^(?={_TIMESTAMP})", complete_lines):  # an entry can have several lines
        about_step = re.match(rf"{_TIMESTAMP}step (\d+)", entry)
        if not about_step or int(about_step[1]) <= step:
            kept.append(entry)
    write_bytes(file, "".join(kept).encode())


class _LogFileHandler(logging.Handler):
    """Appends to a file that stays open. So if another run takes over the folder's path, it gets none of our lines."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        timestamp = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        # On a full disk, writing the metrics or a checkpoint ends the run. Logging that error must not fail too.
        with contextlib.suppress(OSError, ValueError):
            self._file.write(f"{timestamp} {printable(record.getMessage())}\n".encode(errors="replace"))


def describe_launch(step: int) -> dict[str, Any]:
    """Returns this invocation's record for launches.jsonl: its command, machine, commits and package versions."""
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    slurm = {}
    for name in _RECORDED_SLURM_VARIABLES:
        value = os.environ.get(f"SLURM_{name}")
        if value:
            slurm[name.lower()] = value
    jaxlm_checkout = Path(__file__).parents[2]
    return {
        "step": step,
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(map(hide_secrets, sys.orig_argv)),
        "directory": str(Path.cwd()),
        "host": platform.node(),
        "commit": _git_commit(Path.cwd()),
        "jaxlm_commit": _git_commit(jaxlm_checkout) if (jaxlm_checkout / ".git").exists() else None,
        "slurm": slurm,
        "versions": versions,
    }


def _git_commit(folder: Path) -> str | None:
    """Returns the commit of the repository that contains `folder`, with `-dirty` if tracked files have changed."""
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
