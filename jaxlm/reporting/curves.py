"""A run's metrics as curves over its steps, its tokens or its time."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.runs.folder import RunFolder

Axis = Literal["steps", "tokens", "time"]


class Curves:
    def __init__(self, folder: Path) -> None:
        RunFolder(folder).is_run()  # refuses one of a later release
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give a folder that `jaxlm train` wrote.")
        self._folder, self._records = folder, read_lines(folder / "metrics.jsonl")
        if not self._records:
            raise UserError(f"{folder} has logged no step yet. Train it further first.")
        self.names = list(dict.fromkeys(name for record in self._records for name in record))
        self.last_step: int = max(record["step"] for record in self._records)

    def series(self, name: str, axis: Axis = "steps") -> tuple[np.ndarray, np.ndarray]:
        """A value that was not finite is NaN."""
        found = [record for record in self._records if name in record]
        steps = np.array([record["step"] for record in found], float)
        return self.place(steps, axis), np.array([record[name] for record in found], float)

    def place(self, steps: np.ndarray, axis: Axis) -> np.ndarray:
        """Time is the seconds in steps alone, so that a pause or a resume adds none."""
        if axis == "steps":
            return steps
        name = "train/tokens" if axis == "tokens" else "perf/step_seconds"
        logged, values = self.series(name)
        if not len(logged):
            return np.zeros(len(steps))
        launches = read_lines(self._folder / "launches.jsonl") if RunFolder(self._folder).imported_from() else []
        first = launches[0]["step"] if launches else 0  # an import's earlier steps were not this run's
        totals = values if axis == "tokens" else (values * np.diff(logged, prepend=first)).cumsum()
        return np.interp(steps, [first, *logged], [0, *totals])


def name_runs(folders: Sequence[Path]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]
