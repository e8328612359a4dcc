"""The commands that convert models: `jaxlm export`, `jaxlm import` and `jaxlm merge`."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from jaxlm.cli.flags import ModelFlags, parse
from jaxlm.console import busy
from jaxlm.errors import UserError, require_extra
from jaxlm.files import local
from jaxlm.parallel.environment import allocate_on_demand

if TYPE_CHECKING:
    from jaxlm.convert.stored import StoredModel

log = logging.getLogger(__name__)

_VERIFY_TOLERANCE = 1e-3  # relative to the largest logit; two fp32 implementations differ by about 1e-5


@dataclass(frozen=True, kw_only=True)
class ExportFlags(ModelFlags):
    """Writes a model for transformers, PyTorch, Lightning or llama.cpp."""

    out: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]
    """A new or empty folder for hf, peft and soft prompts. For the other formats, a new file."""
    format: Literal["hf", "torch", "lightning", "gguf", "peft"] | None = None
    """None follows the suffix of OUT: .gguf, .pt or .pth for torch, .ckpt for lightning, and otherwise hf.
    torch and lightning include the optimizer's state. peft writes only the adapter; the others merge LoRA in."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = None
    """The type of the exported weights. None keeps the stored type. q8_0 exists only for gguf."""
    weights_only: bool = False
    """Leave out the optimizer's state."""
    verify: bool = False
    """Load the export in transformers, and print how far its logits are from jaxlm's."""
    push_to_hub: Annotated[str | None, tyro.conf.arg(metavar="REPO")] = None
    """Upload the export to this Hub repository. A new repository is created as private."""


def run_export(arguments: list[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)

    from jaxlm.convert import exporting

    format = exporting.choose_format(flags.out, flags.format)
    if flags.verify:
        require_extra("torch", "--verify")
    if flags.push_to_hub:
        exporting.check_repository(flags.push_to_hub, format)
    model = flags.open()
    loads_in_transformers = (
        model.config.model_type in exporting.IN_TRANSFORMERS and model.prompt is None and format not in ("gguf", "peft")
    )
    if flags.verify and not loads_in_transformers:
        raise UserError(
            f"--verify loads the export with transformers alone, which cannot load this model as {format}. "
            "Leave out --verify."
        )

    title = flags.push_to_hub.rpartition("/")[2] if flags.push_to_hub else None
    with busy("Writing"):
        path = exporting.write(model, flags.out, format, flags.dtype, flags.weights_only, title)
    print(path)
    if flags.verify:
        _verify_export(model, path, format, flags.dtype)
    if flags.push_to_hub:
        log.info("Uploading to %s.", flags.push_to_hub)
        print(exporting.push(path, flags.push_to_hub))


def _verify_export(model: "StoredModel", path: Path, format: str, dtype: str | None) -> None:
    from jaxlm.convert.verifying import compare

    with busy("Comparing with transformers"):
        difference, largest_logit, same_ids = compare(model, path, format)
    is_rounded = dtype in ("bfloat16", "float16")
    note = f", including the rounding to {dtype}" if is_rounded else ""
    print(
        f"Largest logit difference from transformers: {difference:.2e}, which is {difference / largest_logit:.1e} of "
        f"the largest logit{note}."
    )
    if same_ids is False:  # it is None for a model without a tokenizer
        raise UserError(f"transformers tokenizes a text differently with {path}. Do not use this export.")
    tolerance = math.inf if is_rounded else _VERIFY_TOLERANCE
    is_close = difference <= largest_logit * tolerance  # false for NaN
    if not is_close:
        raise UserError(
            f"The logits differ by more than {_VERIFY_TOLERANCE:g} of the largest, so {path} is not the same model. "
            "Do not use this export."
        )


@dataclass(frozen=True, kw_only=True)
class ImportFlags(ModelFlags):
    """Turns a model, with any PyTorch optimizer state, into a run folder that `jaxlm train --run-dir` continues."""

    run_dir: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR")]
    """A new or empty folder for the run."""
    weights_only: bool = False
    """Leave out the optimizer's state, and start at step 0."""


def run_import(arguments: list[str]) -> None:
    flags = parse(ImportFlags, "import", arguments)

    from jaxlm.convert.importing import import_model

    run_dir = local(flags.run_dir)
    model = flags.open()
    with busy("Importing"):
        import_model(model, flags.model, run_dir, flags.weights_only)
    print(run_dir)


@dataclass(frozen=True, kw_only=True)
class MergeFlags:
    """Averages the weights of models of one architecture. The result has the first model's settings and tokenizer."""

    models: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="MODEL ...")]
    """Run folders, URLs of runs' mirrors, Hugging Face folders, Hub ids or PyTorch files. LoRA is merged in first."""
    out: Annotated[str, tyro.conf.arg(metavar="DIR")]
    """A new or empty folder for the result."""
    weights: Annotated[tuple[float, ...], tyro.conf.arg(metavar="W ...")] = ()
    """A weight for each model, or for each checkpoint from the latest back, scaled to sum to 1. Default: all equal."""
    last: int | None = None
    """Average this many of each run's latest checkpoints."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The type of the merged weights. None means float32."""


def run_merge(arguments: list[str]) -> None:
    flags = parse(MergeFlags, "merge", arguments)
    allocate_on_demand()

    from jaxlm.convert.merging import merge

    with busy("Merging"):
        path = merge(flags.models, flags.out, flags.weights, flags.last, flags.dtype)
    print(path)
