"""Writes any model in any format. The result appears whole or not at all.

Uploads an export to the Hugging Face Hub.
"""

import dataclasses
import functools
import os
import shlex
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

import bridge
import bridge.configs
from jaxlm.config import Config
from jaxlm.convert.adapters import PEFT_CONFIG, write_peft
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, Tensors, translate_errors
from jaxlm.errors import Outage, UserError, require_extra
from jaxlm.files import atomic, local, require_vacant
from jaxlm.hub import ask, refusal
from jaxlm.models.base import LanguageModel
from jaxlm.network import may_pass
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer

IN_TRANSFORMERS = tuple(name for name, family in bridge.configs.FAMILIES.items() if family.architecture)
_DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_FILES = {"torch": "model.pt", "lightning": "model.ckpt", "gguf": "model.gguf"}
_SUFFIXES = {".pt": "torch", ".pth": "torch", ".ckpt": "lightning", ".gguf": "gguf"}
_CAUSAL = tuple(name for name, family in bridge.configs.FAMILIES.items() if family.causal)
_FAMILIES = {
    "hf": IN_TRANSFORMERS,
    "torch": _CAUSAL,
    "lightning": _CAUSAL,
    "gguf": tuple(name for name in IN_TRANSFORMERS if name in _CAUSAL),
    "peft": IN_TRANSFORMERS,
}


def export(
    ref: str | Path | LanguageModel,
    out: str | Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    step: Step = None,
    tokenizer: str | Tokenizer | None = None,
    adapter: str | Path | None = None,
    weights_only: bool = False,
    **config_overrides: object,
) -> Path:
    """Writes a model for transformers, PyTorch, Lightning or llama.cpp, and returns its path.

    Args:
        ref: Anything that `jaxlm.load` takes, or a model in memory.
        out: A new or empty folder. For one file, as from `torch`, `lightning` and `gguf`, it may be that file.
        format: `hf`, `torch`, `lightning`, `gguf` or `peft`. All but the last merge LoRA into the weights.
        dtype: `float32`, `bfloat16`, `float16` or, for `gguf`, `q8_0`. The default keeps each tensor as it is stored.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to write in place of the model's own, whose rows follow. A model in memory has none.
        adapter: A soft prompt or LoRA to apply first.
        weights_only: Leave the optimizer's state out of `torch` and `lightning`.
        **config_overrides: Fields of `ModelConfig` to change.
    """
    return write(open_model(ref, step, tokenizer, config_overrides, adapter), out, format, dtype, weights_only)


def usual_arguments(config: Config, out: str) -> list[str]:
    """The destination and any flags with which a run of this config is exported."""
    prompted = config.adapter.kind == "prompt"
    if config.model.model_type in IN_TRANSFORMERS:
        return [out, "--format", "peft"] if prompted else [out]
    last = config.in_each_stage()[-1]
    converts = last.optimizer.kind == "adamw" and not last.train.freeze
    return [out if prompted else f"{out}.pt", "--format", "torch", *([] if converts else ["--weights-only"])]


def _check_destination(model: StoredModel, out: str | Path, format: str, dtype: str | None) -> Path:
    """Refuses all that can be refused before a weight is read."""
    path, family = local(out), model.config.model_type
    model.require_built_in("This model", "No other library could run it, so use it through jaxlm.load(..., model=...).")
    if format not in _FAMILIES:
        raise UserError(f"The format {format} is not known. Use one of {', '.join(_FAMILIES)}.")
    if dtype not in (None, *_DTYPES) and (dtype, format) != ("q8_0", "gguf"):
        raise UserError(f"The dtype {dtype} does not serve. Use {', '.join(_DTYPES)}, or q8_0 with --format gguf.")
    meant = _SUFFIXES.get(path.suffix.lower())
    if format in ("hf", "peft") and meant and not path.is_dir():
        raise UserError(f"--format {format} writes a folder, but {out} is named like a file. Use --format {meant}.")
    if format == "peft" and model.adapter is None:
        raise UserError("--format peft writes an adapter, and this model has none. Use --format hf.")
    if model.prompt is not None and format not in ("peft", "torch"):
        raise UserError("A soft prompt cannot be merged into weights. Use --format peft or --format torch.")
    if family not in _FAMILIES[format] and not (model.prompt is not None and format == "torch"):
        working = " or ".join(f"--format {name}" for name in ("hf", *_FILES) if family in _FAMILIES[name])
        lack = "No transformers class computes" if format in ("hf", "peft") else f"--format {format} is not written for"
        raise UserError(f"{lack} a {family} model. Use {working}.")
    if format in _FILES:
        require_extra("gguf" if format == "gguf" else "torch", f"--format {format}")
    if format not in _FILES or model.prompt is not None:
        require_vacant(path)
        return path
    if path.is_dir() or str(out).endswith(os.sep):
        path /= _FILES[format]
    if path.exists():
        raise UserError(f"{path} exists. Nothing was changed; choose another place.")
    return path


def write(model: StoredModel, out: str | Path, format: str, dtype: str | None, weights_only: bool) -> Path:
    path = _check_destination(model, out, format, dtype)
    if dtype in _DTYPES:
        model = dataclasses.replace(model, read=lambda read=model.read: _cast(read(), dtype))  # type: ignore[misc]
        if model.adapter and (format == "peft" or model.prompt is not None):
            model = dataclasses.replace(
                model, adapter=model.adapter._replace(weights=_cast(model.adapter.weights, dtype))
            )
    try:
        with atomic(path.resolve()) as scratch, translate_errors(path):
            if format == "hf":
                from jaxlm.convert.hf import write_hf

                write_hf(model, scratch)
            elif format == "peft":
                write_peft(model, scratch)
            elif model.prompt is not None:
                from jaxlm.convert.to_torch import write_prompt

                write_prompt(model, scratch)
            elif format == "gguf":
                from jaxlm.convert.gguf import write_gguf

                write_gguf(model, scratch, name=path.stem, quantise=dtype == "q8_0")
            else:
                from jaxlm.convert.to_torch import write_torch

                write_torch(model, scratch, lightning=format == "lightning", weights_only=weights_only)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    return path


def _cast(tensors: Tensors, dtype: str) -> Tensors:
    def convert(name: str) -> np.ndarray:
        if name.endswith(".ids"):
            return tensors[name]
        if name.endswith("e_score_correction_bias"):  # its steps of 0.001 would vanish in 16 bits
            return tensors[name].astype(np.float32)
        with np.errstate(over="ignore"):
            narrow = tensors[name].astype(_DTYPES[dtype], copy=False)
        if dtype == "float16" and np.isinf(narrow).any():
            raise UserError(f"{name} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
        return narrow

    return bridge.LazyTensors({name: functools.partial(convert, name) for name in tensors})


# What an earlier export may have left, and transformers would read together with this one's files or in their place.
_OLD_WEIGHTS = ["model*.safetensors*"]
_OLD_TOKENIZER = [
    "tokenizer.model", "added_tokens.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*",
]  # fmt: skip


def check_repository(repo: str, format: str) -> None:
    """Refuses before the export is written."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"--push-to-hub {repo} is not a repository's name: {error}") from error
    api = huggingface_hub.HfApi()
    try:
        user = ask(api.whoami)["name"]
        files = ask(lambda: _list_files(api, repo if "/" in repo else f"{user}/{repo}"))
    except ConnectionError as error:
        raise refusal(error, f"Cannot sign in to the Hugging Face Hub ({error}). Run `hf auth login`.") from error
    held, marker = ("a whole model", "config.json") if format == "peft" else ("an adapter", PEFT_CONFIG)
    if format in ("hf", "peft") and marker in files:
        raise UserError(
            f"{repo} holds {held}. transformers applies an adapter that lies beside a model, so one repository cannot "
            f"hold both. Push to another, or delete {marker} and its weights there."
        )


def _list_files(api: huggingface_hub.HfApi, repo: str) -> list[str]:
    try:
        return api.list_repo_files(repo)
    except RepositoryNotFoundError:
        return []


def push(export: Path, repo: str) -> str:
    """A new repository is private."""
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repo, private=True, exist_ok=True)
        if export.is_dir():
            stale = _OLD_WEIGHTS if (export / "config.json").is_file() else []
            stale = stale + _OLD_TOKENIZER if (export / "tokenizer.json").is_file() else stale
            api.upload_folder(repo_id=url.repo_id, folder_path=export, delete_patterns=stale or None)
        else:
            api.upload_file(repo_id=url.repo_id, path_or_fileobj=export, path_in_repo=export.name)
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise (Outage if may_pass(error) else UserError)(
            f"The upload to {repo} failed: {str(error).strip()[:300]}\n"
            f"The export is whole. Try again with: hf upload --private {repo} {shlex.quote(str(export))}"
        ) from error
    return str(url)
