"""`jaxlm export`"""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from jaxlm.cli.flags import ModelFlags, assignments, parse


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Writes a model as a folder that transformers loads as it is."""

    out: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]
    """A folder that is empty or does not exist."""
    format: Literal["hf"] = "hf"
    """The layout to write."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """None: as the weights are stored."""


def run(arguments: list[str]) -> None:
    flags = parse(Flags, "export", arguments)

    from jaxlm.checkpoints.exporting import export

    options = {"format": flags.format, "dtype": flags.dtype, "step": flags.step, "tokenizer": flags.tokenizer}
    print(export(flags.model, flags.out, **options, **assignments(flags.set)))  # type: ignore[arg-type]
