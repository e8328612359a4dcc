"""Shows steps as they finish: on a progress bar in a terminal or a notebook, and as lines in the log."""

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import Self, SupportsFloat

import rich.progress

from jaxlm import notebook
from jaxlm.config.sections import REWARD
from jaxlm.console import console, duration, printable
from jaxlm.parallel.hosts import is_leader
from jaxlm.reporting.curves import MIN_STEPS_TO_SMOOTH
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

_MAX_SILENCE_SECONDS = 30  # without a bar, a line is logged at least this often, whatever `log.every` is


class StepBar(contextlib.AbstractContextManager):
    """The progress bar of a training run. It is drawn only by the leader, in a terminal or a notebook."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._last_line_time = time.perf_counter()
        self._is_on_terminal = console.is_terminal and is_leader()
        self._notebook_bar = notebook.NotebookBar(total) if notebook.IS_KERNEL and is_leader() else None
        self._is_visible = self._is_on_terminal or self._notebook_bar is not None
        # rich redraws the bar from its own thread, so the spinner and the clock keep moving during a slow step.
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=console,
            disable=not self._is_on_terminal,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("train", total=total, completed=done, status="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_on_terminal:
            self._bar.stop()

    def show_activity(self, activity: str) -> None:
        """Sets the label in front of the bar, such as "train" or "validate"."""
        self._bar.update(self._task, description=printable(activity))

    def show_step(
        self,
        progress: Progress,
        lr: float,
        metrics: Mapping[str, SupportsFloat],
        tokens_per_second: float,
        seconds_left: float,
        log_line: bool,
    ) -> None:
        """Updates the bar. It also logs a line if `log_line` is set, or if nothing has been shown for a while."""
        lead = REWARD if f"train/{REWARD}" in metrics else "loss"  # on-policy, the loss says nothing of progress
        headline = f"{lead} {float(metrics[f'train/{lead}']):.4f}"
        speed = f"{tokens_per_second:,.0f} tokens/s  ETA {duration(seconds_left)}"
        self._bar.update(self._task, completed=progress.step, status=f"{headline}  {speed}")
        if self._notebook_bar:
            self._notebook_bar.update(progress.step, f"{headline}  {speed}")

        has_been_silent = not self._is_visible and time.perf_counter() - self._last_line_time > _MAX_SILENCE_SECONDS
        if not (log_line or has_been_silent):
            return
        parts = [f"step {progress.step}/{self._total}", headline]
        if lead == "loss" and progress.smoothed_loss is not None and progress.step >= MIN_STEPS_TO_SMOOTH:
            parts.append(f"smoothed {progress.smoothed_loss:.4f}")
        left_out = [f"train/{lead}", "train/loss", "train/grad_norm"]
        rewards = [name for name in metrics if name.startswith(f"train/{REWARD}/")]
        if len(rewards) == 1:  # it would repeat the headline
            left_out += rewards
        for name, value in metrics.items():
            if name.startswith("train/") and name not in left_out:
                parts.append(f"{name.removeprefix('train/')} {float(value):.4g}")
        parts += [f"lr {lr:.2e}", speed]
        log.info("%s", "  ".join(parts), extra={"on_bar": self._is_visible})  # with a bar, only train.log gets it
        self._last_line_time = time.perf_counter()
