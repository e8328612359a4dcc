"""Draws the loss, the learning rate, the gradient norm and the throughput of runs."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlm.console import printable
from jaxlm.errors import UserError
from jaxlm.files import atomic, read_lines
from jaxlm.runs.folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")
_PANELS = {
    "Loss": "train/smoothed_loss",
    "Learning rate": "train/lr",
    "Gradient norm": "train/grad_norm",
    "Tokens a second": "perf/tokens_per_second",
}
_MARKERS = "osD^v"


def plot(folders: Sequence[Path], out: Path) -> None:
    import matplotlib

    kind = out.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise UserError(f"--out {out} does not end in {', '.join(f'.{name}' for name in FORMATS)}. Choose one.")
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a run's name may be in a script that the font lacks
        figure = draw(folders)
        try:
            with atomic(out) as scratch:
                figure.savefig(scratch, format=kind, dpi=110)
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Choose another place.") from error


def draw(folders: Sequence[Path]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 6.2))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.95, wspace=0.18, hspace=0.2)
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    legend = []
    for index, (folder, name) in enumerate(zip(folders, _names(folders), strict=True)):
        RunFolder(folder).is_run()  # refuses one of a later release
        records, colour = _records(folder), f"C{index}"
        panels["Loss"].plot(*_series(records, "train/loss"), color=colour, alpha=0.25, linewidth=0.8)
        for title, key in _PANELS.items():
            steps, values = _series(records, key)
            (line,) = panels[title].plot(steps, values, "." if len(steps) == 1 else "-", color=colour, linewidth=1.3)
        legend.append((line, f"{name}: training"))
        keys = dict.fromkeys(key for r in records for key in r if key.startswith("val/") and key.endswith("/loss"))
        for number, key in enumerate(keys):
            marker = _MARKERS[number % len(_MARKERS)]
            (line,) = panels["Loss"].plot(*_series(records, key), marker, color=colour, markersize=5, mfc="white")
            legend.append((line, f"{name}: {key[4:-5]}"))

    for title, panel in panels.items():
        panel.set_title(title, loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        panel.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}")
        if title != "Loss":
            panel.set_ylim(bottom=0)
        if panel.get_subplotspec().is_last_row():
            panel.set_xlabel("Step")
    shown = panels["Loss"].legend([line for line, _ in legend], ["text"] * len(legend), frameon=False, loc=1)
    for text, (_, label) in zip(shown.get_texts(), legend, strict=True):
        text.set_text(printable(label))  # given directly, a label that starts with _ would be left out
    return figure


def _names(folders: Sequence[Path]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _records(folder: Path) -> list[dict[str, Any]]:
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} has no metrics.jsonl. Give a folder that `jaxlm train` wrote.")
    if not (records := read_lines(folder / "metrics.jsonl")):
        raise UserError(f"{folder} has logged no step yet. Train it further first.")
    return records


def _series(records: list[dict[str, Any]], key: str) -> tuple[list[int], list[float]]:
    """A value that was not finite leaves a gap."""
    found = [record for record in records if key in record]
    return [r["step"] for r in found], [float("nan") if r[key] is None else r[key] for r in found]
