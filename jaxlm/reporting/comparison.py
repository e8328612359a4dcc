"""`jaxlm compare`: the settings in which runs differ and their results, as a table or as rows of data."""

import collections
import fnmatch
import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config import Config
from jaxlm.config.sections import REWARD
from jaxlm.config.values import flatten, plain
from jaxlm.console import duration, format_table, printable
from jaxlm.errors import UserError
from jaxlm.files import local, read_lines
from jaxlm.reporting.curves import Curves, name_runs
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

_BEST_MODES = {
    "val/*/loss": "min",
    "val/*/objective": "min",
    "val/*/bits_per_byte": "min",
    "val/*accuracy": "max",
    "val/*/margin": "max",
}
"""The metrics whose best value is shown, and whether that is the lowest or the highest."""


class Point(NamedTuple):
    """A metric's value at one step."""

    step: int
    value: float


@dataclass
class RunResult:
    """One run in a comparison."""

    name: str
    path: Path
    settings: dict[str, Any]
    status: str
    steps: int
    total_steps: int
    tokens: int
    seconds: float = 0.0
    tokens_per_second: float | None = None
    last: dict[str, Point] = field(default_factory=dict)
    best: dict[str, Point] = field(default_factory=dict)


def compare(*runs: str | Path | Iterable[str | Path]) -> list[dict[str, Any]]:
    """Returns one row for each run, as `pandas.DataFrame` takes them, and as `jaxlm compare --json` prints them.

    A row has the run's status, steps, tokens and time, each setting in which the runs differ, and its last and best
    metrics. [Monitoring](monitoring.md#results-as-data) lists the keys.

    Args:
        *runs: Run folders, one by one or as a list. The runs may still be training.
    """
    folders = []
    for argument in runs:
        paths = [argument] if isinstance(argument, str | Path) else argument
        folders += [local(path) for path in paths]
    return as_rows(read_results(folders))


def read_results(folders: Sequence[Path]) -> list[RunResult]:
    if not folders:
        raise UserError("There is nothing to compare. Give two or more run folders.")
    runs = [RunFolder(folder) for folder in folders]
    results = [_read_result(run, name) for run, name in zip(runs, name_runs(folders), strict=True)]
    _warn_if_validation_differs(runs)
    return results


def has_diverged(progress: Progress, config: Config) -> bool:
    """Returns whether a checkpoint was saved because too many steps in a row were not finite."""
    return progress.skipped_in_a_row > config.train.max_skipped_steps


# Rows of data


def as_rows(results: Sequence[RunResult]) -> list[dict[str, Any]]:
    """Returns a row for each run. All rows have the same keys, and hold only what JSON can."""
    setting_names = _find_differing_settings(results)
    last_names = _all_keys(result.last for result in results)
    best_names = _all_keys(result.best for result in results)
    rows = []
    for result in results:
        row: dict[str, Any] = {"run": result.name, "path": str(result.path)}
        for name in setting_names:
            row[name] = result.settings.get(name)
        row |= {
            "status": result.status,
            "steps": result.steps,
            "total_steps": result.total_steps,
            "tokens": result.tokens,
            "seconds": result.seconds,
            "tokens_per_second": result.tokens_per_second,
        }
        for name in last_names:
            last = result.last.get(name)
            row[name] = last.value if last and math.isfinite(last.value) else None
            row[f"{name}/last_step"] = last.step if last else None
            if name in best_names:
                best = result.best.get(name)
                row[f"{name}/best"] = best.value if best else None
                row[f"{name}/best_step"] = best.step if best else None
        rows.append(row)
    return rows


def _find_differing_settings(results: Sequence[RunResult]) -> list[str]:
    differing = []
    for name in _all_keys(result.settings for result in results):
        values = [result.settings.get(name) for result in results]
        if any(value != values[0] for value in values):
            differing.append(name)
    return differing


def _all_keys(dicts: Iterable[dict[str, Any]]) -> list[str]:
    """Returns the keys that any of the dicts has, in the order in which they first appear."""
    keys: dict[str, None] = {}
    for values in dicts:
        keys |= dict.fromkeys(values)
    return list(keys)


# The table


def as_table(results: Sequence[RunResult], width: int | None = None) -> str:
    """Returns the table as text, with a column for each run. Runs that do not fit the width go to further tables."""
    setting_names = _find_differing_settings(results)
    if width is None:
        return _format_group(results, setting_names)
    groups = [[results[0]]]
    for result in results[1:]:
        table = _format_group([*groups[-1], result], setting_names)
        if max(map(len, table.splitlines())) <= width:
            groups[-1].append(result)
        else:
            groups.append([result])
    return "\n\n\n".join(_format_group(group, setting_names) for group in groups)


def _format_group(results: Sequence[RunResult], setting_names: Sequence[str]) -> str:
    settings = _side_by_side([_format_settings(result, setting_names) for result in results])
    numbers = _side_by_side([_format_numbers(result) for result in results])
    header = ["", *(_one_line(result.name) for result in results)]
    blank_row = [""] * len(header)
    return format_table(header, [*settings, blank_row, *numbers])


def _side_by_side(columns: Sequence[dict[str, str]]) -> list[list[str]]:
    """Returns a row for each label that any column has: the label, and then each column's value or a dash."""
    rows = []
    for label in _all_keys(columns):
        cells = [label, *(column.get(label, "-") for column in columns)]
        rows.append([_one_line(cell) for cell in cells])
    return rows


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _format_settings(result: RunResult, names: Sequence[str]) -> dict[str, str]:
    return {name: _format_setting(result.settings.get(name, "-")) for name in names}


def _format_setting(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " ".join(map(_format_setting, value)) or "-"
    return json.dumps(value)


def _format_numbers(result: RunResult) -> dict[str, str]:
    cells = {
        "status": result.status,
        "steps": f"{result.steps:,} of {result.total_steps:,}",
        "tokens": f"{result.tokens:,}",
        "time": duration(result.seconds),
        "tokens/s": f"{result.tokens_per_second:,.0f}" if result.tokens_per_second else "-",
    }
    for name, last in result.last.items():
        cells[f"{name}, last"] = _format_value(last.value)
        if last.step != result.steps:
            cells[f"{name}, last"] += f" at {last.step:,}"
        best = result.best.get(name)
        if best:
            cells[f"{name}, best"] = f"{_format_value(best.value)} at {best.step:,}"
    return cells


def _format_value(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3g}"  # a loss that has exploded can have 30 digits


# Reading a run


def _read_result(run: RunFolder, name: str) -> RunResult:
    config = run.config()
    saved_steps = run.steps()
    saved = run.progress(saved_steps[-1]) if saved_steps else Progress()
    result = RunResult(
        name=name,
        path=run.path,
        settings=_list_settings(run),
        status=_name_status(saved, config),
        steps=saved.step,
        total_steps=config.train.steps,
        tokens=saved.tokens,
    )
    if read_lines(run.metrics):  # a run that was imported, or has only just started, has none
        _add_metrics(result, Curves(run.path), config)
    return result


def _name_status(saved: Progress, config: Config) -> str:
    if has_diverged(saved, config):
        return "diverged"
    if saved.step >= config.train.steps and not saved.before_first_step:
        return "finished"
    return "unfinished"


def _list_settings(run: RunFolder) -> dict[str, Any]:
    description = run.description()
    settings = {name: value for name, value in flatten(description.config).items() if name not in ("name", "stages")}
    for number, stage in enumerate(description.config.stages, start=1):
        stage_settings = {"steps": stage.steps, "reset_optimizer": stage.reset_optimizer, **stage.settings}
        for name, value in stage_settings.items():
            settings[f"stage {number}: {name}"] = value
    for argument, function_name in description.code.items():
        settings[f"{argument} (from Python)"] = function_name
    return plain(settings)


def _add_metrics(result: RunResult, curves: Curves, config: Config) -> None:
    # The log is ahead of the last checkpoint while a run trains. It is behind after a stop between two logged steps.
    if curves.last_step > result.steps:
        result.status = "unfinished"
        result.steps = curves.last_step
        result.tokens = round(curves.length("tokens"))
    result.seconds = float(curves.length("time"))
    _, speeds = curves.series("perf/tokens_per_second")
    if np.isfinite(speeds).any():
        result.tokens_per_second = float(np.nanmedian(speeds))  # a process's slow first step would distort a mean

    best_modes = _find_ranked_metrics(curves, config)
    for name in (f"train/{REWARD}" if config.data.samples_answers else "train/loss", *best_modes):
        steps, values = curves.series(name)
        if len(values):
            result.last[name] = Point(int(steps[-1]), float(values[-1]))
        if name in best_modes and np.isfinite(values).any():
            best = np.nanargmax(values) if best_modes[name] == "max" else np.nanargmin(values)
            result.best[name] = Point(int(steps[best]), float(values[best]))


def _find_ranked_metrics(curves: Curves, config: Config) -> dict[str, str]:
    """Returns "min" or "max" for each of the run's metrics that has a best value."""
    modes = {}
    scores = {f"val/*/{name}": "max" for name in config.score_names}
    for pattern, mode in (_BEST_MODES | scores).items():
        for name in fnmatch.filter(curves.names, pattern):
            modes[name] = mode
    if config.checkpoint.best_metric:
        modes[config.checkpoint.best_metric] = config.checkpoint.best_mode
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
