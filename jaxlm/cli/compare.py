"""`jaxlm compare`"""

from dataclasses import dataclass
from typing import Annotated

import tyro

from jaxlm.cli.flags import parse
from jaxlm.errors import UserError
from jaxlm.files import local


@dataclass(frozen=True)
class Flags:
    """Prints a table of the settings in which runs differ, with their last and best metrics, tokens and time."""

    run_dirs: Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR ...")]
    """Run folders. They may still be training."""


def run(arguments: list[str]) -> None:
    if not (folders := [local(folder) for folder in parse(Flags, "compare", arguments).run_dirs]):
        raise UserError("There is nothing to compare. Give two run folders or more.")

    from jaxlm.reporting.comparison import compare

    print(compare(folders))
