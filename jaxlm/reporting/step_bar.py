"""Shows the steps as they finish: on a bar in a terminal, and as lines in the log."""

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import Self, SupportsFloat

import rich.progress

from jaxlm.console import console, duration, printable
from jaxlm.parallel.hosts import is_leader
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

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
