"""`jaxlm import`"""

from dataclasses import dataclass
from typing import Annotated

import tyro

from jaxlm.cli.flags import ModelFlags, parse
from jaxlm.console import busy
from jaxlm.files import local


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Turns a model, with any PyTorch optimizer state, into a run folder that `jaxlm train --run-dir` continues."""

    run_dir: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR")]
    """A folder that is empty or does not exist."""
    weights_only: bool = False
    """Leave out the optimizer's state, and start at step 0."""


def run(arguments: list[str]) -> None:
    flags = parse(Flags, "import", arguments)

    from jaxlm.convert.importing import import_model

    run_dir, model = local(flags.run_dir), flags.open()
    with busy("Importing"):
        import_model(model, flags.model, run_dir, flags.weights_only)
    print(run_dir)
