"""`jaxlm plot`: draws the loss, the learning rate, the gradient norm and the throughput of one run or several."""

import fnmatch
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlm.console import printable
from jaxlm.errors import UserError
from jaxlm.files import atomic
from jaxlm.reporting.curves import Axis, Curves, name_runs

if TYPE_CHECKING:  # matplotlib is slow to import, so the functions import it when they need it
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

FORMATS = ("png", "svg", "pdf")
_OTHER_PANELS = {
    "Learning rate": "train/lr",
    "Gradient norm": "train/grad_norm",
    "Tokens a second": "perf/tokens_per_second",
}
"""The title and the metric of each panel after the loss."""
_VALIDATION_MARKERS = "osD^v"
_MIN_STEPS_TO_SMOOTH = 2000  # the moving average lags by 20 steps, which would be visible in a shorter run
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


def plot(folders: Sequence[Path], out: Path, axis: Axis = "steps") -> None:
    """Draws the runs, and saves the figure in the format that the suffix of `out` names."""
    import matplotlib

    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in FORMATS:
        suffixes = ", ".join(f".{name}" for name in FORMATS)
        raise UserError(f"--out {out} does not end in {suffixes}. Choose one of those.")
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a run's name may have characters that the font lacks
        figure = draw(folders, axis)
        try:
            with atomic(out) as scratch:
                figure.savefig(scratch, format=file_format, dpi=110)
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Choose another place.") from error


def draw(folders: Sequence[Path], axis: Axis = "steps") -> "Figure":
    """Returns a figure with four panels, in which each run has its own colour."""
    from matplotlib.figure import Figure

    runs = [Curves(folder) for folder in folders]
    smooth = all(run.last_step >= _MIN_STEPS_TO_SMOOTH for run in runs)
    x_label, unit = _choose_unit(axis, longest=max(run.length(axis) for run in runs))

    figure = Figure(figsize=(10, 6.2))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.95, wspace=0.18, hspace=0.2)
    grid = figure.subplots(2, 2, sharex=True)
    loss_panel, *other_panels = grid.flat

    legend = []
    for index, (run, name) in enumerate(zip(runs, name_runs(folders), strict=True)):
        colour = f"C{index}"
        for label, line in _draw_losses(loss_panel, run, axis, unit, colour, smooth):
            legend.append((f"{name}: {label}", line))
        for panel, metric in zip(other_panels, _OTHER_PANELS.values(), strict=True):
            x, values = run.series(metric, axis)
            panel.plot(x / unit, values, _line_style(len(x)), color=colour, linewidth=1.3)

    _style_panel(loss_panel, "Loss", axis)
    _add_legend(loss_panel, legend)
    for panel, title in zip(other_panels, _OTHER_PANELS, strict=True):
        _style_panel(panel, title, axis)
        panel.set_ylim(bottom=0)
    for panel in grid[-1]:
        panel.set_xlabel(x_label)
    return figure


def _choose_unit(axis: Axis, longest: float) -> tuple[str, int]:
    """Returns the label and the size of the largest unit of which the longest run has at least two."""
    for label, unit in _UNITS[axis]:
        if longest >= 2 * unit:
            return label, unit
    return _UNITS[axis][-1]


def _draw_losses(
    panel: "Axes", run: Curves, axis: Axis, unit: int, colour: str, smooth: bool
) -> list[tuple[str, "Line2D"]]:
    """Draws the training loss as a line and each validation loss as markers. Returns the entries for the legend."""
    x, values = run.series("train/loss", axis)
    alpha = 0.25 if smooth else 0.7
    [line] = panel.plot(x / unit, values, _line_style(len(x)), color=colour, alpha=alpha, linewidth=0.8)
    entries = [("training", line)]
    if smooth:
        x, values = run.series("train/smoothed_loss", axis)
        [line] = panel.plot(x / unit, values, color=colour, linewidth=1.3)
        entries = [("training, smoothed", line)]

    markers = itertools.cycle(_VALIDATION_MARKERS)
    for metric in fnmatch.filter(run.names, "val/*/loss"):
        x, values = run.series(metric, axis)
        [line] = panel.plot(x / unit, values, next(markers), color=colour, markersize=5, markerfacecolor="white")
        entries.append((metric.removeprefix("val/").removesuffix("/loss"), line))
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


def _add_legend(panel: "Axes", entries: list[tuple[str, "Line2D"]]) -> None:
    # matplotlib leaves out a label that starts with "_", as a run's name may. So the labels are filled in afterwards.
    lines = [line for _, line in entries]
    legend = panel.legend(lines, ["placeholder"] * len(lines), frameon=False, loc="upper right")
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(printable(label))
