"""The commands that convert models: `jaxlm export`, `jaxlm import` and `jaxlm merge`."""

import logging
import math
from collections.abc import Callable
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
    from jaxlm.data.batch import Batch

log = logging.getLogger(__name__)

_VERIFY_TOLERANCE = 1e-3  # relative to the largest logit; two fp32 implementations differ by about 1e-5
_VERIFY_TOKENS = 8192
_VERIFY_SEQ_LEN = 512


@dataclass(frozen=True, kw_only=True)
class ExportFlags(ModelFlags):
    """Writes a model for transformers, PyTorch, Lightning or llama.cpp."""

    out: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]
    """A new or empty folder for hf, peft and soft prompts. For the other formats, a new file."""
    format: Literal["hf", "torch", "lightning", "gguf", "peft"] | None = None
    """The default follows the suffix of OUT: .gguf, .pt or .pth for torch, .ckpt for lightning, and otherwise hf.
    torch and lightning include the optimizer's state. peft writes only the adapter; the others merge LoRA in."""
    dtype: Annotated[str | None, tyro.conf.arg(metavar="TYPE")] = None
    """The type to round the weights to: float32, bfloat16 or float16, or for gguf also q8_0, q5_1, q5_0, q4_1, q4_0 or
    mxfp4. By default, they are not rounded."""
    weights_only: bool = False
    """Leave out the optimizer's state."""
    verify: bool = False
    """Print what --dtype's rounding costs. For any format but gguf, also compare the logits with transformers'."""
    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SOURCE ...")] = ()
    """The text or chats on which --verify measures the rounding. The default is jaxlm's built-in English text."""
    push_to_hub: Annotated[str | None, tyro.conf.arg(metavar="REPO")] = None
    """Upload the export to this Hub repository. A new repository is created as private."""


def run_export(arguments: list[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)

    from jaxlm.convert import exporting

    format = exporting.choose_format(flags.out, flags.format)
    dtype = flags.dtype and flags.dtype.lower()  # llama.cpp writes Q4_0
    if flags.data and not flags.verify:
        raise UserError("--data is the text on which --verify measures the rounding. Add --verify.")
    if flags.push_to_hub:
        exporting.check_repository(flags.push_to_hub, format)
    model = flags.open()
    exporting.check_export(model, flags.out, format, dtype)
    checks = _prepare_checks(flags, model, format, dtype) if flags.verify else []

    title = flags.push_to_hub.rpartition("/")[2] if flags.push_to_hub else None
    with busy("Writing"):
        path = exporting.write(model, flags.out, format, dtype, flags.weights_only, title)
    print(path)
    for check in checks:
        check(path)
    if flags.push_to_hub:
        log.info("Uploading to %s.", flags.push_to_hub)
        print(exporting.push(path, flags.push_to_hub))


def _prepare_checks(
    flags: ExportFlags, model: "StoredModel", format: str, dtype: str | None
) -> list[Callable[[Path], None]]:
    """Returns what --verify does once the export is written. Whatever would stop that is refused now."""
    from jaxlm.convert.exporting import IN_TRANSFORMERS
    from jaxlm.inference.evaluation import read_batches

    checks: list[Callable[[Path], None]] = []
    is_whole_model = model.prompt is None and format != "peft"
    if is_whole_model and model.config.model_type in IN_TRANSFORMERS and format != "gguf":
        require_extra("torch", "--verify")
        checks.append(lambda path: _compare_with_transformers(model, path, format, dtype))

    if is_whole_model and dtype not in (None, "float32") and model.config.causal and model.tokenizer:
        if not flags.data:
            log.info("The rounding is measured on jaxlm's built-in English text. For your own, add --data.")
        batches = read_batches(model, flags.model, flags.data or ["builtin"], _VERIFY_TOKENS, _VERIFY_SEQ_LEN)
        checks.append(lambda _: _report_rounding(model, str(dtype), batches))
    elif flags.data:
        raise UserError(
            "--data measures what a --dtype below float32 costs a whole causal model with a tokenizer. This export is "
            "not of that kind, so leave out --data."
        )
    if not checks:
        raise UserError(
            f"--verify has nothing to measure: transformers alone cannot load this model as {format}, and no --dtype "
            "rounds its weights. Leave out --verify."
        )
    return checks


def _report_rounding(model: "StoredModel", dtype: str, batches: "list[Batch]") -> None:
    from jaxlm.convert.exporting import rounded
    from jaxlm.inference.rounding import measure_rounding

    cost = measure_rounding(model, rounded(model, dtype), batches)
    print(f"The rounding to {dtype}, on {cost.tokens:,} tokens:")
    print(f"  KL divergence from the full model: {cost.divergence:.3g} nats per token")
    print(f"  The likeliest next token is another one at {cost.changed_share:.1%} of the positions")


def _compare_with_transformers(model: "StoredModel", path: Path, format: str, dtype: str | None) -> None:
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
    model.warn_if_untrained("an imported run")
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
    """The type of the merged weights. The default is float32."""


def run_merge(arguments: list[str]) -> None:
    flags = parse(MergeFlags, "merge", arguments)
    allocate_on_demand()

    from jaxlm.convert.merging import merge

    with busy("Merging"):
        path = merge(flags.models, flags.out, flags.weights, flags.last, flags.dtype)
    print(path)
