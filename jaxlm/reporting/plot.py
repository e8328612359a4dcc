"""`jaxlm plot`: draws the chosen metrics of one run or several, or their loss, rate, gradient norm and throughput."""

import difflib
import fnmatch
import itertools
import logging
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlm.config.sections import REWARD
from jaxlm.console import abridge, printable
from jaxlm.errors import UserError
from jaxlm.files import atomic
from jaxlm.reporting.curves import MIN_STEPS_TO_SMOOTH, Axis, Curves, name_runs

if TYPE_CHECKING:  # matplotlib is slow to import, so the functions import it when they need it
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

log = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")
_OTHER_PANELS = {
    "loss": {
        "Learning rate": "train/lr",
        "Gradient norm": "train/grad_norm",
        "Tokens a second": "perf/tokens_per_second",
    },
    REWARD: {
        "Tokens in an answer": "train/answer_tokens",
        "Entropy": "train/entropy",
        "Share of groups with equal rewards": "train/equal_groups",
    },
}
"""The first panel shows the loss or the reward. For each, these are the titles and the metrics of the other panels."""
_VALIDATION_MARKERS = "osD^v"
_MAX_MARKED_POINTS = 30  # a metric with few points, such as a validation score, gets a marker on each
_MAX_PANELS = 24
_UNITS = {
    "steps": [("Step", 1)],
    "tokens": [
        ("Billions of tokens", 10**9),
        ("Millions of tokens", 10**6),
        ("Thousands of tokens", 1000),
        ("Tokens", 1),
    ],
    "time": [("Hours of training", 3600), ("Minutes of training", 60), ("Seconds of training", 1)],
}


def plot(folders: Sequence[Path], out: Path, axis: Axis = "steps", metrics: Sequence[str] = ()) -> None:
    """Draws the runs, and saves the figure in the format that the suffix of `out` names."""
    import matplotlib

    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in FORMATS:
        suffixes = ", ".join(f".{name}" for name in FORMATS)
        raise UserError(f"--out {out} does not end in {suffixes}. Choose one of those.")
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a run's name may have characters that the font lacks
        figure = draw_metrics(folders, metrics, axis) if metrics else draw(folders, axis)
        try:
            with atomic(out) as scratch:
                figure.savefig(scratch, format=file_format, dpi=110)
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Choose another place.") from error


def draw(folders: Sequence[Path], axis: Axis = "steps") -> "Figure":
    """Returns a figure with four panels, in which each run has its own colour."""
    from matplotlib.figure import Figure

    runs = [Curves(folder) for folder in folders]
    lead = REWARD if all(run.ends_with_reward for run in runs) else "loss"
    smooth = lead == "loss" and all(run.last_step >= MIN_STEPS_TO_SMOOTH for run in runs)
    x_label, unit = _choose_unit(axis, longest=max(run.length(axis) for run in runs))

    figure = Figure(figsize=(10, 6.2))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.95, wspace=0.18, hspace=0.2)
    grid = figure.subplots(2, 2, sharex=True)
    first_panel, *other_panels = grid.flat

    legend = []
    for run, name, colour in zip(runs, name_runs(folders), _choose_colours(len(runs)), strict=True):
        for label, line in _draw_results(first_panel, run, lead, axis, unit, colour, smooth):
            legend.append((f"{name}: {label}", line))
        for panel, metric in zip(other_panels, _OTHER_PANELS[lead].values(), strict=True):
            x, values = run.series(metric, axis)
            panel.plot(x / unit, values, _line_style(len(x)), color=colour, linewidth=1.3)

    _style_panel(first_panel, lead.capitalize(), axis)
    _add_legend(first_panel, legend, "upper right" if lead == "loss" else "lower right")
    for panel, title in zip(other_panels, _OTHER_PANELS[lead], strict=True):
        _style_panel(panel, title, axis)
        panel.set_ylim(bottom=0)
    for panel in grid[-1]:
        panel.set_xlabel(x_label)
    return figure


def draw_metrics(folders: Sequence[Path], patterns: Sequence[str], axis: Axis = "steps") -> "Figure":
    """Returns a figure with a panel for each metric that the names or patterns match, and a line for each run."""
    from matplotlib.figure import Figure

    runs = [Curves(folder) for folder in folders]
    metrics = _find_metrics(runs, patterns)
    x_label, unit = _choose_unit(axis, longest=max(run.length(axis) for run in runs))

    columns = min(len(metrics), 2)
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(figsize=(10, 1.2 + 3 * rows), layout="constrained")
    panels: dict[str, Axes] = {}
    for number, metric in enumerate(metrics, start=1):
        panel = figure.add_subplot(rows, columns, number, sharex=panels.get(metrics[0]))
        _style_panel(panel, printable(metric), axis)
        panel.set_xlabel(x_label)
        panels[metric] = panel

    legend = []
    for run, name, colour in zip(runs, name_runs(folders), _choose_colours(len(runs)), strict=True):
        missing = [metric for metric in metrics if metric not in run.names]
        if missing:
            log.warning("%s has not logged %s.", name, abridge(missing))
        for metric, panel in panels.items():
            x, values = run.series(metric, axis)
            marker = "o" if len(x) <= _MAX_MARKED_POINTS else ""
            [line] = panel.plot(x / unit, values, color=colour, linewidth=1.3, marker=marker, markersize=4)
        legend.append((name, line))
    _add_legend(figure, legend, "outside right upper")
    return figure


def _find_metrics(runs: Sequence[Curves], patterns: Sequence[str]) -> list[str]:
    """Returns the logged metrics that the names or patterns match, and refuses one that matches none."""
    logged: dict[str, None] = {}
    for run in runs:
        logged |= dict.fromkeys(name for name in run.names if name not in ("step", "time"))

    metrics: dict[str, None] = {}
    for pattern in patterns:
        matches = [pattern] if pattern in logged else fnmatch.filter(logged, pattern)
        if not matches:
            closest = ", ".join(difflib.get_close_matches(pattern, logged, n=5, cutoff=0))
            raise UserError(f"--metric {pattern} is not logged by any of these runs. The closest are {closest}.")
        metrics |= dict.fromkeys(matches)
    if len(metrics) > _MAX_PANELS:
        raise UserError(
            f"--metric {' '.join(patterns)} matches {len(metrics)} metrics, and a plot holds {_MAX_PANELS}. Name fewer."
        )
    return list(metrics)


def _choose_colours(count: int) -> list["ColorType"]:
    """Returns a colour for each run. matplotlib's usual ones repeat after ten, and a sweep may have more runs."""
    from matplotlib import colormaps

    if count <= 10:
        return [f"C{index}" for index in range(count)]
    return [colormaps["turbo"](index / (count - 1)) for index in range(count)]


def _choose_unit(axis: Axis, longest: float) -> tuple[str, int]:
    """Returns the label and the size of the largest unit of which the longest run has at least two."""
    for label, unit in _UNITS[axis]:
        if longest >= 2 * unit:
            return label, unit
    return _UNITS[axis][-1]


def _draw_results(
    panel: "Axes", run: Curves, name: str, axis: Axis, unit: int, colour: "ColorType", smooth: bool
) -> list[tuple[str, "Line2D"]]:
    """Draws the loss or the reward: training's as a line, and each validation set's as markers. Returns the legend."""
    x, values = run.series(f"train/{name}", axis)
    alpha = 0.25 if smooth else 0.7
    [line] = panel.plot(x / unit, values, _line_style(len(x)), color=colour, alpha=alpha, linewidth=0.8)
    entries = [("training", line)]
    if smooth:
        x, values = run.series("train/smoothed_loss", axis)
        [line] = panel.plot(x / unit, values, color=colour, linewidth=1.3)
        entries = [("training, smoothed", line)]

    markers = itertools.cycle(_VALIDATION_MARKERS)
    for metric in fnmatch.filter(run.names, f"val/*/{name}"):
        x, values = run.series(metric, axis)
        [line] = panel.plot(x / unit, values, next(markers), color=colour, markersize=5, markerfacecolor="white")
        entries.append((metric.removeprefix("val/").removesuffix(f"/{name}"), line))
    return entries


def _line_style(point_count: int) -> str:
    return "." if point_count == 1 else "-"  # a line with a single point would be invisible


def _style_panel(panel: "Axes", title: str, axis: Axis) -> None:
    from matplotlib.ticker import MaxNLocator

    panel.set_title(title, loc="left", fontweight="bold")
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=axis == "steps", steps=[1, 2, 5, 10]))
    panel.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}")


def _add_legend(parent: "Axes | Figure", entries: list[tuple[str, "Line2D"]], location: Any) -> None:
    # matplotlib leaves out a label that starts with "_", as a run's name may. So the labels are filled in afterwards.
    lines = [line for _, line in entries]
    legend = parent.legend(lines, ["placeholder"] * len(lines), frameon=False, loc=location)
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(printable(label))
