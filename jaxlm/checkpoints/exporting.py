"""Writes any model in any format. The result appears whole or not at all."""

import dataclasses
import functools
import importlib
import os
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import bridge
from jaxlm.checkpoints.choosing import Step
from jaxlm.checkpoints.references import open_model
from jaxlm.checkpoints.stored import StoredModel, Tensors, bridging
from jaxlm.errors import UserError
from jaxlm.files import atomic, require_vacant

_DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_FILES = {"torch": "model.pt", "lightning": "model.ckpt", "gguf": "model.gguf"}
_FAMILIES = {"hf": ("llama", "deepseek_v3"), "gguf": ("llama",)}


def export(
    ref: str | Path,
    out: str | Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    step: Step = None,
    tokenizer: str | None = None,
    weights_only: bool = False,
    **config_overrides: Any,
) -> Path:
    """Writes a model for transformers, PyTorch, Lightning or llama.cpp, and returns its path.

    Args:
        ref: Anything that `jaxlm.load` takes.
        out: For `hf` a folder that is empty or does not exist, and otherwise a new file or a folder to put it in.
        format: `hf`, `torch`, `lightning` or `gguf`.
        dtype: `float32`, `bfloat16`, `float16` or, for `gguf`, `q8_0`. The default keeps each tensor as it is stored.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to write in place of the model's own.
        weights_only: Leave the optimizer's state out of `torch` and `lightning`.
        **config_overrides: Fields of `ModelConfig` to change.
    """
    path = destination(out, format, dtype)
    write(open_model(ref, step, tokenizer, config_overrides), path, format, dtype, weights_only)
    return path


def destination(out: str | Path, format: str, dtype: str | None) -> Path:
    """Where the export goes. Refuses all that can be refused before the model is opened."""
    path = Path(out).expanduser()
    if format != "hf" and format not in _FILES:
        raise UserError(f"The format {format} is not known. Use hf, {', '.join(_FILES)}.")
    if dtype not in (None, *_DTYPES) and (dtype, format) != ("q8_0", "gguf"):
        raise UserError(f"The dtype {dtype} does not serve. Use {', '.join(_DTYPES)}, or q8_0 with --format gguf.")
    if format == "hf":
        require_vacant(path)
        return path
    require_extra("gguf" if format == "gguf" else "torch", f"--format {format}")
    if (path := path / _FILES[format] if path.is_dir() or str(out).endswith(os.sep) else path).exists():
        raise UserError(f"{path} exists. Nothing was changed; choose another place.")
    return path


def require_extra(name: str, purpose: str) -> None:
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{purpose} needs {name} ({error}). Add that extra: pip install '.[{name}]'") from error


def write(model: StoredModel, path: Path, format: str, dtype: str | None, weights_only: bool) -> None:
    family = model.config.model_type
    if family not in _FAMILIES.get(format, (family,)):
        working = " or ".join(
            f"--format {name}" for name in ("hf", *_FILES) if family in _FAMILIES.get(name, (family,))
        )
        reader = "No transformers class computes" if format == "hf" else "GGUF is written for llama, and not for"
        raise UserError(f"{reader} a {family} model. Use {working}.")
    if dtype in _DTYPES:
        model = dataclasses.replace(model, read=lambda read=model.read: _converted(read(), dtype))  # type: ignore[misc]
    try:
        with atomic(path.resolve()) as scratch, bridging(path):
            if format == "hf":
                from jaxlm.checkpoints.to_hf import write_hf

                write_hf(model, scratch)
            elif format == "gguf":
                from jaxlm.checkpoints.to_gguf import write_gguf

                write_gguf(model, scratch, name=path.stem, quantise=dtype == "q8_0")
            else:
                from jaxlm.checkpoints.to_torch import write_torch

                write_torch(model, scratch, lightning=format == "lightning", weights_only=weights_only)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error


def _converted(tensors: Tensors, dtype: str) -> Tensors:
    def convert(name: str) -> np.ndarray:
        if name.endswith("e_score_correction_bias"):  # its steps of 0.001 would vanish in 16 bits
            return tensors[name].astype(np.float32)
        with np.errstate(over="ignore"):
            narrow = tensors[name].astype(_DTYPES[dtype], copy=False)
        if dtype == "float16" and np.isinf(narrow).any():
            raise UserError(f"{name} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
        return narrow

    return bridge.LazyTensors({name: functools.partial(convert, name) for name in tensors})
