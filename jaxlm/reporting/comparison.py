"""`jaxlm compare`: a table of runs side by side, with the settings in which they differ and their results."""

import collections
import fnmatch
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxlm.config import CheckpointConfig
from jaxlm.config.values import flatten, plain
from jaxlm.console import duration, format_table, printable
from jaxlm.reporting.curves import Curves, name_runs
from jaxlm.runs.folder import RunFolder

log = logging.getLogger(__name__)

_BEST_MODES = {
    "val/*/loss": "min",
    "val/*/objective": "min",
    "val/*/bits_per_byte": "min",
    "val/*accuracy": "max",
    "val/*/margin": "max",
}
"""The metrics whose best value is shown, and whether that is the lowest or the highest."""


def compare(folders: Sequence[Path]) -> str:
    """Returns the table as text, with a column for each run."""
    runs = [RunFolder(folder) for folder in folders]
    settings = _side_by_side([_list_settings(run) for run in runs])
    differing_settings = [row for row in settings if len(set(row[1:])) > 1]
    results = _side_by_side([_list_results(run) for run in runs])
    _warn_if_validation_differs(runs)
    header = ["", *map(_one_line, name_runs(folders))]
    blank_row = [""] * len(header)
    return format_table(header, [*differing_settings, blank_row, *results])


def _side_by_side(columns: Sequence[dict[str, str]]) -> list[list[str]]:
    """Returns a row for each label that any column has: the label, and then each column's value or a dash."""
    labels: dict[str, None] = {}
    for column in columns:
        labels |= dict.fromkeys(column)
    rows = []
    for label in labels:
        cells = [label, *(column.get(label, "-") for column in columns)]
        rows.append([_one_line(cell) for cell in cells])
    return rows


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _list_settings(run: RunFolder) -> dict[str, str]:
    description = run.description()
    settings = {name: value for name, value in flatten(description.config).items() if name not in ("name", "stages")}
    for number, stage in enumerate(description.config.stages, start=1):
        stage_settings = {"steps": stage.steps, "reset_optimizer": stage.reset_optimizer, **stage.settings}
        for name, value in stage_settings.items():
            settings[f"stage {number}: {name}"] = value
    for argument, function_name in description.code.items():
        settings[f"{argument}="] = function_name
    return {name: _format_setting(value) for name, value in settings.items()}


def _format_setting(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, tuple | list):
        return " ".join(map(_format_setting, value)) or "-"
    return json.dumps(plain(value))


def _list_results(run: RunFolder) -> dict[str, str]:
    curves = Curves(run.path)
    config = run.config()
    tokens = curves.length("tokens")
    seconds = curves.length("time")
    results = {
        "steps": f"{curves.last_step:,} of {config.train.steps:,}",
        "tokens": f"{tokens:,.0f}",
        "time": duration(seconds),
        "tokens/s": f"{tokens / seconds:,.0f}" if seconds else "-",
    }
    best_modes = _find_ranked_metrics(curves, config.checkpoint)
    for name in ("train/loss", *best_modes):
        steps, values = curves.series(name)
        if len(values):
            results[f"{name}, last"] = f"{values[-1]:.4f}"
        if name in best_modes and np.isfinite(values).any():
            best = np.nanargmin(values) if best_modes[name] == "min" else np.nanargmax(values)
            results[f"{name}, best"] = f"{values[best]:.4f} at {steps[best]:,.0f}"
    return results


def _find_ranked_metrics(curves: Curves, config: CheckpointConfig) -> dict[str, str]:
    """Returns "min" or "max" for each of the run's metrics that has a best value."""
    modes = {}
    for pattern, mode in _BEST_MODES.items():
        for name in fnmatch.filter(curves.names, pattern):
            modes[name] = mode
    if config.best_metric:
        modes[config.best_metric] = config.best_mode
    return modes


def _warn_if_validation_differs(runs: Sequence[RunFolder]) -> None:
    """Warns if two runs have validation sets with the same name but different content."""
    fingerprints = collections.defaultdict(set)
    for run in runs:
        steps = run.steps()
        if steps:
            for name, fingerprint in run.progress(steps[-1]).measured_on.items():
                fingerprints[name].add(fingerprint)
    for name, distinct in fingerprints.items():
        if name.startswith("val/") and len(distinct) > 1:
            log.warning("The runs measured %s on different text, tokens or losses, so compare them with care.", name)
