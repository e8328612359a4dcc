"""Runs side by side: the settings in which they differ, and what they came to."""

import fnmatch
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxlm.config.values import flatten, plain
from jaxlm.console import duration, printable
from jaxlm.reporting.curves import Curves, name_runs
from jaxlm.runs.folder import RunFolder

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("val/*/loss", "val/*/objective", "val/*/bits_per_byte")
_HIGHER_IS_BETTER = ("val/*accuracy", "val/*/margin")


def compare(folders: Sequence[Path]) -> str:
    """A table with a column for each run."""
    runs, names = [RunFolder(folder) for folder in folders], name_runs(folders)
    settings, results = [_list_settings(run) for run in runs], [_list_results(run) for run in runs]
    rows = [["", *names]]
    for key in dict.fromkeys(key for one in settings for key in one):
        cells = [one.get(key, "-") for one in settings]
        rows += [[key, *cells]] if len(set(cells)) > 1 else []
    rows.append([""] * len(rows[0]))
    rows += [[key, *(one.get(key, "-") for one in results)] for key in dict.fromkeys(key for x in results for key in x)]
    _warn_of_other_rows(runs)
    rows = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _list_settings(run: RunFolder) -> dict[str, str]:
    description = run.description()
    values = {name: x for name, x in flatten(description.config).items() if name not in ("name", "stages")}
    for number, stage in enumerate(description.config.stages, start=1):
        own = {"steps": stage.steps, "reset_optimizer": stage.reset_optimizer, **stage.settings}
        values |= {f"stage {number}: {name}": value for name, value in own.items()}
    values |= {f"{argument}=": name for argument, name in description.code.items()}
    return {name: _show(value) for name, value in values.items()}


def _show(value: object) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(_show, value)) or "-"
    return value if isinstance(value, str) else json.dumps(plain(value))


def _list_results(run: RunFolder) -> dict[str, str]:
    curves, config = Curves(run.path), run.config()
    tokens, seconds = (curves.place(np.array([curves.last_step]), axis)[0] for axis in ("tokens", "time"))
    results = {"steps": f"{curves.last_step:,} of {config.train.steps:,}", "tokens": f"{tokens:,.0f}"}
    results |= {"time": duration(seconds), "tokens/s": f"{tokens / seconds:,.0f}" if seconds else "-"}
    signs = {name: 1 for pattern in _LOWER_IS_BETTER for name in fnmatch.filter(curves.names, pattern)}
    signs |= {name: -1 for pattern in _HIGHER_IS_BETTER for name in fnmatch.filter(curves.names, pattern)}
    if config.checkpoint.best_metric:
        signs[config.checkpoint.best_metric] = 1 if config.checkpoint.best_mode == "min" else -1
    for name in dict.fromkeys(["train/loss", *signs]):
        steps, values = curves.series(name)
        if len(values):
            results[f"{name}, last"] = f"{values[-1]:.4f}"
        if name in signs and np.isfinite(values).any():
            best = np.nanargmin(signs[name] * values)
            results[f"{name}, best"] = f"{values[best]:.4f} at {steps[best]:,.0f}"
    return results


def _warn_of_other_rows(runs: Sequence[RunFolder]) -> None:
    known = [run.progress(run.steps()[-1]).measured_on for run in runs if run.steps()]
    for name in fnmatch.filter(dict.fromkeys(name for one in known for name in one), "val/*"):
        if len({one[name] for one in known if name in one}) > 1:
            log.warning("The runs' %s differ in their text, tokens or loss, so compare them with care.", name)
