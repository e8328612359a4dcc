"""The commands that report on runs: `jaxlm plot` and `jaxlm compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from jaxlm.cli.flags import parse
from jaxlm.errors import UserError
from jaxlm.files import local

_RunFolders = Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR ...")]


@dataclass(frozen=True)
class PlotFlags:
    """Plots the loss, the learning rate, the gradient norm and the throughput of one or more runs."""

    run_dirs: _RunFolders
    """The run folders. The runs may still be training."""
    out: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A .png, .svg or .pdf file. None means plot.png, in the run folder or, for several runs, in the current folder."""
    x: Literal["steps", "tokens", "time"] = "steps"
    """What the x axis shows. time counts only the time spent in training steps."""


def run_plot(arguments: list[str]) -> None:
    flags = parse(PlotFlags, "plot", arguments)
    folders = [local(folder) for folder in flags.run_dirs]
    if not folders:
        raise UserError("There is nothing to plot. Give one or more run folders.")
    if flags.out:
        out = local(flags.out)
    elif len(folders) == 1:
        out = folders[0] / "plot.png"
    else:
        out = Path("plot.png")

    from jaxlm.reporting.plot import plot

    plot(folders, out, flags.x)
    print(out)


@dataclass(frozen=True)
class CompareFlags:
    """Prints a table of the settings in which runs differ, with their last and best metrics, tokens and time."""

    run_dirs: _RunFolders
    """The run folders. The runs may still be training."""


def run_compare(arguments: list[str]) -> None:
    flags = parse(CompareFlags, "compare", arguments)
    folders = [local(folder) for folder in flags.run_dirs]
    if not folders:
        raise UserError("There is nothing to compare. Give two or more run folders.")

    from jaxlm.reporting.comparison import compare

    print(compare(folders))
