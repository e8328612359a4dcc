"""`jaxlm export`"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from jaxlm.cli.flags import ModelFlags, parse
from jaxlm.console import busy
from jaxlm.errors import UserError, require_extra

if TYPE_CHECKING:
    from jaxlm.convert.stored import StoredModel

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the largest logit; two fp32 implementations differ by about 1e-5


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Writes a model for transformers, PyTorch, Lightning or llama.cpp."""

    out: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]
    """For hf, peft and a soft prompt a folder that is empty or does not exist, and otherwise a new file."""
    format: Literal["hf", "torch", "lightning", "gguf", "peft"] = "hf"
    """torch and lightning include the optimizer's state. peft is an adapter alone; the others merge LoRA in."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = None
    """None: as the weights are stored. q8_0 is for gguf."""
    weights_only: bool = False
    """Leave the optimizer's state out."""
    verify: bool = False
    """Load the export in transformers, and print how far its logits are from jaxlm's."""
    push_to_hub: Annotated[str | None, tyro.conf.arg(metavar="REPO")] = None
    """Upload the export to this repository. A new one is private."""


def run(arguments: list[str]) -> None:
    flags = parse(Flags, "export", arguments)

    from jaxlm.convert import exporting

    if flags.verify:
        require_extra("torch", "--verify")
    if flags.push_to_hub:
        exporting.check_repository(flags.push_to_hub, flags.format)
    model = flags.open()
    loadable = model.config.model_type in exporting.IN_TRANSFORMERS and model.prompt is None
    if flags.verify and (flags.format in ("gguf", "peft") or not loadable):
        raise UserError(f"--verify needs transformers alone to load this model as {flags.format}. Leave it out.")
    with busy("Writing"):
        path = exporting.write(model, flags.out, flags.format, flags.dtype, flags.weights_only)
    print(path)
    if flags.verify:
        _verify(model, path, flags)
    if flags.push_to_hub:
        log.info("Uploading to %s.", flags.push_to_hub)
        print(exporting.push(path, flags.push_to_hub))


def _verify(model: "StoredModel", path: Path, flags: Flags) -> None:
    from jaxlm.convert.verifying import compare

    with busy("Comparing with transformers"):
        difference, largest, same_ids = compare(model, path, flags.format)
    rounded = flags.dtype in ("bfloat16", "float16")
    print(
        f"Largest logit difference from transformers: {difference:.2e}, which is {difference / largest:.1e} of the "
        f"largest logit{f', rounding to {flags.dtype} included' if rounded else ''}."
    )
    if same_ids is False:
        raise UserError(f"transformers tokenizes a text differently with {path}. Do not use this export.")
    if not difference <= largest * (float("inf") if rounded else _TOLERANCE):
        raise UserError(f"That is more than {_TOLERANCE:g}, so {path} is not the same model. Do not use this export.")
