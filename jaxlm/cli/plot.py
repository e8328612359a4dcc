"""`jaxlm plot`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from jaxlm.cli.flags import parse
from jaxlm.errors import UserError
from jaxlm.files import local


@dataclass(frozen=True)
class Flags:
    """Draws the loss, the learning rate, the gradient norm and the throughput of one run or several."""

    run_dirs: Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR ...")]
    """Run folders. They may still be training."""
    out: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A .png, .svg or .pdf file. None: plot.png, in the folder of a single run and otherwise here."""
    x: Literal["steps", "tokens", "time"] = "steps"
    """What the curves run over. time is that of the steps alone."""


def run(arguments: list[str]) -> None:
    flags = parse(Flags, "plot", arguments)
    if not (folders := [local(folder) for folder in flags.run_dirs]):
        raise UserError("There is nothing to draw. Give one run folder or several.")

    from jaxlm.reporting.plot import plot

    out = local(flags.out) if flags.out else (folders[0] if len(folders) == 1 else Path()) / "plot.png"
    plot(folders, out, flags.x)
    print(out)
