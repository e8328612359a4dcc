"""Reads a run's metrics.jsonl: as rows for `jaxlm.metrics`, and as curves for `jaxlm plot` and `jaxlm compare`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxlm.config.sections import REWARD
from jaxlm.errors import UserError
from jaxlm.files import local, read_lines
from jaxlm.runs.folder import RunFolder

Axis = Literal["steps", "tokens", "time"]

MIN_STEPS_TO_SMOOTH = 2000
"""The log, the summary and the plot show the smoothed loss only from this many steps on.

The moving average lags by 20 steps. In a short run, the loss may have fallen tenfold in that time.
"""


def metrics(run: str | Path) -> list[dict[str, Any]]:
    """Returns a run's metrics as one row for each logged step, in order, as `pandas.DataFrame` takes them.

    Every row has the same keys: `step`, `time` (the Unix time of the step's last entry) and the name of each metric.
    A value is None if it was not logged at that step, or was not finite. The run may still be training.
    """
    return Curves(local(run)).rows()


class Curves:
    """The logged metrics of one run."""

    def __init__(self, folder: Path) -> None:
        self._run = RunFolder(folder)
        self._run.is_run()  # raises if a newer jaxlm wrote the folder. A folder with only metrics.jsonl is fine.
        if not self._run.metrics.is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give a folder that `jaxlm train` wrote.")
        self._records = read_lines(self._run.metrics)
        if not self._records:
            raise UserError(f"{folder} has logged no step yet. Train it further first.")
        self.last_step: int = max(record["step"] for record in self._records)
        names: dict[str, None] = {}
        for record in self._records:
            names |= dict.fromkeys(record)
        self.names = list(names)
        """The names of all metrics, in the order in which they first appear."""

    @property
    def ends_with_reward(self) -> bool:
        """Whether the last step was one of GRPO. A branch also has its parent's metrics."""
        steps = [record for record in self._records if "train/loss" in record]
        return bool(steps) and f"train/{REWARD}" in steps[-1]

    def rows(self) -> list[dict[str, Any]]:
        """Merges the records of each step, such as its training metrics and its validation, into one row."""
        rows: dict[int, dict[str, Any]] = {}
        for record in self._records:
            row = rows.setdefault(record["step"], dict.fromkeys(self.names))
            row.update(record)
        return [rows[step] for step in sorted(rows)]

    def series(self, name: str, axis: Axis = "steps") -> tuple[np.ndarray, np.ndarray]:
        """Returns the x and y values of a metric's curve. A value that was not finite is NaN."""
        records = [record for record in self._records if name in record]
        steps = np.array([record["step"] for record in records], float)
        values = np.array([record[name] for record in records], float)
        return self._convert_steps(steps, axis), values

    def length(self, axis: Axis) -> float:
        """Returns how far the run has come, in steps, tokens or seconds."""
        return self._convert_steps(np.array([self.last_step]), axis)[0]

    def _convert_steps(self, steps: np.ndarray, axis: Axis) -> np.ndarray:
        """Converts step numbers to tokens or seconds. Only time in steps counts, so a pause or a resume adds none."""
        if axis == "steps":
            return steps
        first_step = self._first_step()
        if axis == "tokens":
            logged_steps, totals = self.series("train/tokens")
        else:
            logged_steps, seconds_per_step = self.series("perf/step_seconds")
            totals = np.cumsum(seconds_per_step * np.diff(logged_steps, prepend=first_step))
        return np.interp(steps, [first_step, *logged_steps], [0, *totals])

    def _first_step(self) -> int:
        """Returns the step at which jaxlm began to train. An imported run took its earlier steps elsewhere."""
        if not self._run.imported_from():
            return 0
        launches = read_lines(self._run.path / "launches.jsonl")
        return launches[0]["step"] if launches else 0


def name_runs(folders: Sequence[Path]) -> list[str]:
    """Names each run by its path without the shared part: runs/a/1 and runs/b/1 become a/1 and b/1."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]
