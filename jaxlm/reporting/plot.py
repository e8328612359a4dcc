"""Draws the loss, the learning rate, the gradient norm and the throughput of runs."""

import fnmatch
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxlm.console import printable
from jaxlm.errors import UserError
from jaxlm.files import atomic
from jaxlm.reporting.curves import Axis, Curves, name_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")
_PANELS = {
    "Loss": "train/loss",
    "Learning rate": "train/lr",
    "Gradient norm": "train/grad_norm",
    "Tokens a second": "perf/tokens_per_second",
}
_MARKERS = "osD^v"
_STEPS_TO_SMOOTH = 2000  # the average lags by 20 steps, which in a shorter run would show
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
    import matplotlib

    kind = out.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise UserError(f"--out {out} does not end in {', '.join(f'.{name}' for name in FORMATS)}. Choose one.")
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a run's name may be in a script that the font lacks
        figure = draw(folders, axis)
        try:
            with atomic(out) as scratch:
                figure.savefig(scratch, format=kind, dpi=110)
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Choose another place.") from error


def draw(folders: Sequence[Path], axis: Axis = "steps") -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 6.2))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.95, wspace=0.18, hspace=0.2)
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    runs, legend = [Curves(folder) for folder in folders], []
    smooth = min(run.last_step for run in runs) >= _STEPS_TO_SMOOTH
    longest = max(run.place(np.array([run.last_step]), axis)[0] for run in runs)
    label, unit = next((label, unit) for label, unit in _UNITS[axis] if longest >= 2 * unit or unit == 1)
    for index, (run, name) in enumerate(zip(runs, name_runs(folders), strict=True)):
        colour = f"C{index}"
        for title, key in _PANELS.items():
            x, values = run.series(key, axis)
            faint = {"alpha": 0.25 if smooth else 0.7, "linewidth": 0.8} if title == "Loss" else {"linewidth": 1.3}
            panels[title].plot(x / unit, values, "." if len(x) == 1 else "-", color=colour, **faint)
        if smooth:
            x, values = run.series("train/smoothed_loss", axis)
            panels["Loss"].plot(x / unit, values, color=colour, linewidth=1.3)
        legend.append((panels["Loss"].lines[-1], f"{name}: training{', smoothed' * smooth}"))
        for number, key in enumerate(fnmatch.filter(run.names, "val/*/loss")):
            (x, values), marker = run.series(key, axis), _MARKERS[number % len(_MARKERS)]
            (line,) = panels["Loss"].plot(x / unit, values, marker, color=colour, markersize=5, mfc="white")
            legend.append((line, f"{name}: {key[4:-5]}"))

    for title, panel in panels.items():
        panel.set_title(title, loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=axis == "steps", steps=[1, 2, 5, 10]))
        panel.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}")
        if title != "Loss":
            panel.set_ylim(bottom=0)
        if panel.get_subplotspec().is_last_row():
            panel.set_xlabel(label)
    shown = panels["Loss"].legend([line for line, _ in legend], ["text"] * len(legend), frameon=False, loc=1)
    for text, (_, entry) in zip(shown.get_texts(), legend, strict=True):
        text.set_text(printable(entry))  # given directly, a label that starts with _ would be left out
    return figure
