"""`jaxlm merge`"""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from jaxlm.cli.flags import parse
from jaxlm.console import busy
from jaxlm.parallel.environment import allocate_on_demand


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Averages the weights of like models. The result has the first one's settings and tokenizer."""

    models: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="MODEL ...")]
    """Run folders, their mirrors' URLs, Hugging Face folders, Hub ids or PyTorch files. LoRA is merged in first."""
    out: Annotated[str, tyro.conf.arg(metavar="DIR")]
    """A folder that is empty or does not exist."""
    weights: Annotated[tuple[float, ...], tyro.conf.arg(metavar="W ...")] = ()
    """One for each model, or for each checkpoint from the latest back. They are scaled to a sum of 1. None: equal."""
    last: int | None = None
    """Take this many of each run's latest checkpoints."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Of the result. None: float32."""


def run(arguments: list[str]) -> None:
    flags = parse(Flags, "merge", arguments)
    allocate_on_demand()

    from jaxlm.convert.merging import merge

    with busy("Merging"):
        path = merge(flags.models, flags.out, flags.weights, flags.last, flags.dtype)
    print(path)
