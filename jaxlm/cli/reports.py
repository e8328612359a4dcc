"""The commands that report on runs: `jaxlm plot` and `jaxlm compare`."""

import itertools
import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from jaxlm.cli.flags import parse
from jaxlm.errors import UserError
from jaxlm.files import local

if TYPE_CHECKING:
    from jaxlm.reporting.comparison import RunResult

_RunFolders = Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR ...")]
_RepeatedNames = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME ...")]


@dataclass(frozen=True)
class PlotFlags:
    """Plots the loss, the learning rate, the gradient norm and the throughput of runs, or the metrics that you name."""

    run_dirs: _RunFolders
    """The run folders. The runs may still be training."""
    out: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A .png, .svg or .pdf file. The default is plot.png, in the run folder or, for several runs, in this folder."""
    x: Literal["steps", "tokens", "time"] = "steps"
    """What the x axis shows. time counts only the time spent in training steps."""
    metric: _RepeatedNames = field(default_factory=list)
    """Plot these metrics instead, one in each panel: names such as train/lr, or patterns such as 'val/*/loss'."""


def run_plot(arguments: list[str]) -> None:
    flags = parse(PlotFlags, "plot", arguments)
    folders = [local(folder) for folder in flags.run_dirs]
    if not folders:
        raise UserError("There is nothing to plot. Give one or more run folders.")
    if [] in flags.metric:
        raise UserError("--metric has no value. Give a metric's name, such as train/loss.")
    metrics = list(itertools.chain.from_iterable(flags.metric))
    if flags.out:
        out = local(flags.out)
    elif len(folders) == 1:
        out = folders[0] / "plot.png"
    else:
        out = Path("plot.png")

    from jaxlm.reporting.plot import plot

    plot(folders, out, flags.x, metrics)
    print(out)


@dataclass(frozen=True)
class CompareFlags:
    """Prints a table of the settings in which runs differ, with their last and best metrics, tokens and time."""

    run_dirs: _RunFolders
    """The run folders. The runs may still be training."""
    json: bool = False
    """Print a JSON list with an object for each run, in place of the table."""


def run_compare(arguments: list[str]) -> None:
    flags = parse(CompareFlags, "compare", arguments)
    folders = [local(folder) for folder in flags.run_dirs]

    from jaxlm.reporting.comparison import read_results

    print_comparison(read_results(folders), as_json=flags.json)


def print_comparison(results: Sequence["RunResult"], as_json: bool) -> None:
    from jaxlm.reporting.comparison import as_rows, as_table

    if as_json:
        print(json.dumps(as_rows(results), indent=2))
    elif sys.stdout.isatty():
        print(as_table(results, shutil.get_terminal_size().columns))
    else:
        print(as_table(results))
