"""Exports a model in any format, and uploads an export to the Hugging Face Hub.

An export is written to a scratch path and then renamed, so it appears either complete or not at all.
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

from bridge.families import FAMILIES
from jaxlm.config import Config
from jaxlm.convert.adapters import PEFT_CONFIG, write_peft
from jaxlm.convert.hf import NEW_TOKENS_FILE, write_hf
from jaxlm.convert.references import open_model
from jaxlm.convert.stored import StoredModel, map_tensors, translate_errors
from jaxlm.errors import Outage, UserError, require_extra
from jaxlm.files import atomic, local, require_vacant
from jaxlm.hub import refusal, request
from jaxlm.models.base import LanguageModel
from jaxlm.network import is_transient
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer

IN_TRANSFORMERS = tuple(name for name, family in FAMILIES.items() if family.architecture)
"""The families that transformers has a class for."""
_CAUSAL = tuple(name for name, family in FAMILIES.items() if family.causal)
_FAMILIES_OF_FORMAT = {
    "hf": IN_TRANSFORMERS,
    "torch": _CAUSAL,
    "lightning": _CAUSAL,
    "gguf": tuple(name for name in IN_TRANSFORMERS if name in _CAUSAL),
    "peft": IN_TRANSFORMERS,
}
# The formats that are a single file, each with the name that the file gets if the destination is a folder.
_FILE_OF_FORMAT = {"torch": "model.pt", "lightning": "model.ckpt", "gguf": "model.gguf"}
# The formats that a file with each suffix may have. The first is chosen if no format is given.
_FORMATS_OF_SUFFIX = {
    ".gguf": ("gguf",),
    ".pt": ("torch", "lightning"),
    ".pth": ("torch", "lightning"),
    ".ckpt": ("lightning", "torch"),
}
# People give these suffixes to several kinds of file, so the format has to be named.
_AMBIGUOUS_SUFFIXES = (".bin", ".pkl", ".tar")
# These suffixes promise a file that jaxlm does not write, or writes only as a part of a folder.
_FOREIGN_SUFFIXES = (
    ".safetensors", ".onnx", ".tflite", ".pb", ".h5", ".keras", ".npz", ".npy", ".msgpack", ".pte", ".pt2", ".ggml",
    ".mlmodel", ".mlpackage", ".json", ".zip", ".gz", ".tgz",
)  # fmt: skip
_DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
QUANTISATIONS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4")
"""The further dtypes of a GGUF file."""

# An upload deletes these files of an earlier export, because they would still be read.
_STALE_WEIGHTS = ["model*.safetensors*", NEW_TOKENS_FILE]
_STALE_TOKENIZER = [
    "tokenizer.model", "added_tokens.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*",
]  # fmt: skip


def export(
    ref: str | Path | LanguageModel,
    out: str | Path,
    *,
    format: str | None = None,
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
        out: A new or empty folder. For `torch`, `lightning` and `gguf`, which write one file, it may be that file.
        format: `hf`, `torch`, `lightning`, `gguf` or `peft`. All but `peft` merge LoRA into the weights. The default
            follows the suffix of `out`: `.gguf`, `.pt` or `.pth`, `.ckpt`, and otherwise `hf`.
        dtype: `float32`, `bfloat16`, `float16` or, for `gguf`, `q8_0`, `q5_1`, `q5_0`, `q4_1`, `q4_0` or `mxfp4`.
            The default keeps each tensor as it is stored.
        step: A run's checkpoint, by number or as `best`. The default is the latest.
        tokenizer: A tokenizer to write in place of the model's own. Each token's rows move to its new id. A model in
            memory has no tokenizer of its own.
        adapter: A soft prompt or LoRA to apply first.
        weights_only: Leave the optimizer's state out of `torch` and `lightning`.
        **config_overrides: Fields of `ModelConfig` to change.
    """
    format = choose_format(out, format)
    return write(open_model(ref, step, tokenizer, config_overrides, adapter), out, format, dtype, weights_only)


def choose_format(out: str | Path, format: str | None) -> str:
    """Returns `format`, or the one that the suffix of `out` stands for. It refuses a suffix that would mislead."""
    if format is not None and format not in _FAMILIES_OF_FORMAT:
        raise UserError(f"The format {format} is not known. Use one of {', '.join(_FAMILIES_OF_FORMAT)}.")
    suffix = file_suffix(out)
    if suffix is None:
        return format or "hf"
    if suffix in _FOREIGN_SUFFIXES:
        raise UserError(
            f"{out} is named like a {suffix} file, which is not a format of an export. Name a folder, which gets "
            "safetensors for transformers, or a file that ends in .gguf, .pt or .ckpt."
        )
    if suffix in _AMBIGUOUS_SUFFIXES:
        if format not in _FILE_OF_FORMAT:
            raise UserError(
                f"{out} is named like a file, but {suffix} does not say which kind. Name a folder, or use "
                "--format torch, lightning or gguf."
            )
        return format
    fitting = _FORMATS_OF_SUFFIX[suffix]
    if format is not None and format not in fitting:
        raise UserError(
            f"{out} is named like a {fitting[0]} file, which --format {format} does not write. "
            f"Choose another name, or use --format {fitting[0]}."
        )
    return format or fitting[0]


def file_suffix(out: str | Path) -> str | None:
    """Returns the suffix of a destination that is named like a file. A name such as `smol-1.7b` is a folder's."""
    suffix = local(out).suffix.lower()
    if _is_folder(out) or suffix not in (*_FORMATS_OF_SUFFIX, *_AMBIGUOUS_SUFFIXES, *_FOREIGN_SUFFIXES):
        return None
    return suffix


def write(
    model: StoredModel, out: str | Path, format: str, dtype: str | None, weights_only: bool, title: str | None = None
) -> Path:
    """Exports an opened model. `title` heads the model card, and by default is the name of the folder."""
    path = check_export(model, out, format, dtype)
    if format in _FILE_OF_FORMAT:
        model.warn_if_untrained(f"a {format} file")
    title = title or path.resolve().name
    if dtype in _DTYPES:
        cast = functools.partial(_cast, dtype)
        model = model.map_weights(cast)
        writes_adapter = format == "peft" or model.prompt is not None
        if model.adapter and writes_adapter:
            adapter = model.adapter._replace(weights=map_tensors(model.adapter.weights, cast))
            model = dataclasses.replace(model, adapter=adapter)
    try:
        with atomic(path.resolve()) as scratch, translate_errors(path):
            if format == "hf":
                write_hf(model, scratch, title)
            elif format == "peft":
                write_peft(model, scratch, title)
            elif format == "gguf":
                from jaxlm.convert.gguf import write_gguf  # gguf and torch are optional dependencies

                write_gguf(model, scratch, name=path.stem, quantisation=dtype if dtype in QUANTISATIONS else None)
            else:
                from jaxlm.convert.to_torch import write_prompt, write_torch

                if model.prompt is None:
                    write_torch(model, scratch, lightning=format == "lightning", weights_only=weights_only)
                else:
                    write_prompt(model, scratch)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    return path


def check_export(model: StoredModel, out: str | Path, format: str, dtype: str | None) -> Path:
    """Refuses what can be refused without reading a weight, and returns the path that `write` would write."""
    _check_format(model, format, dtype)
    return _choose_path(model, out, format)


def rounded(model: StoredModel, dtype: str) -> StoredModel:
    """Returns the model with the values that an export in `dtype` holds."""
    if dtype in _DTYPES:
        return model.map_weights(functools.partial(_cast, dtype))
    from jaxlm.convert.gguf import with_quantised_values

    return with_quantised_values(model, dtype)


def usual_arguments(config: Config, out: str) -> list[str]:
    """Returns a destination and flags with which `jaxlm export` accepts a run that has this config."""
    has_prompt = config.adapter.kind == "prompt"
    if config.model.model_type in IN_TRANSFORMERS:
        return [out, "--format", "peft"] if has_prompt else [out]
    arguments = [out if has_prompt else f"{out}.pt", "--format", "torch"]
    last_stage = config.in_each_stage()[-1]
    if last_stage.optimizer.kind != "adamw" or last_stage.train.freeze:
        arguments.append("--weights-only")
    return arguments


def _check_format(model: StoredModel, format: str, dtype: str | None) -> None:
    model.require_built_in("This model", "No other library could run it, so use it through jaxlm.load(..., model=...).")
    if dtype in QUANTISATIONS and format != "gguf":
        raise UserError(f"{dtype} exists only for GGUF. Add --format gguf, or choose one of {', '.join(_DTYPES)}.")
    if dtype not in (None, *QUANTISATIONS, *_DTYPES):
        raise UserError(
            f"jaxlm does not write the dtype {dtype}. Use {', '.join(_DTYPES)}, or for GGUF "
            f"{', '.join(QUANTISATIONS)}. For llama.cpp's other types, such as Q4_K_M, export float32 and convert that "
            "file with llama-quantize."
        )
    if format == "peft" and model.adapter is None:
        raise UserError("--format peft writes an adapter, and this model has none. Use --format hf.")
    if model.prompt is not None and format not in ("peft", "torch"):
        raise UserError("A soft prompt cannot be merged into weights. Use --format peft or --format torch.")

    family = model.config.model_type
    writes_prompt_alone = model.prompt is not None and format == "torch"
    if family not in _FAMILIES_OF_FORMAT[format] and not writes_prompt_alone:
        usable = [f"--format {name}" for name in ("hf", *_FILE_OF_FORMAT) if family in _FAMILIES_OF_FORMAT[name]]
        cause = f"--format {format} does not support a {family} model"
        if format in ("hf", "peft"):
            cause = f"No transformers class computes a {family} model"
        raise UserError(f"{cause}. Use {' or '.join(usable)}.")
    if format in _FILE_OF_FORMAT:
        require_extra("gguf" if format == "gguf" else "torch", f"--format {format}")


def _choose_path(model: StoredModel, out: str | Path, format: str) -> Path:
    """Returns the folder or file to write, and refuses to replace anything."""
    path = local(out)
    if model.prompt is not None and file_suffix(out):
        raise UserError(
            f"A soft prompt is written as a folder, but {out} is named like a file. "
            "Name a folder, and use --format torch or --format peft."
        )
    if format not in _FILE_OF_FORMAT or model.prompt is not None:
        require_vacant(path)
        return path
    if _is_folder(out):
        path /= _FILE_OF_FORMAT[format]
    if path.exists():
        raise UserError(f"{path} exists. Nothing was changed; choose another place.")
    return path


def _is_folder(out: str | Path) -> bool:
    return local(out).is_dir() or str(out).endswith(os.sep)


def _cast(dtype: str, name: str, array: np.ndarray) -> np.ndarray:
    if name.endswith(".ids"):  # an adapter's token ids
        return array
    if name.endswith("e_score_correction_bias"):  # the router's bias moves in steps of 0.001, which 16 bits would lose
        return array.astype(np.float32)
    with np.errstate(over="ignore"):
        array = array.astype(_DTYPES[dtype], copy=False)
    if dtype == "float16" and np.isinf(array).any():
        raise UserError(f"{name} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
    return array


# Uploading


def check_repository(repo: str, format: str) -> None:
    """Refuses an upload that cannot work, before time is spent on writing the export."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"--push-to-hub {repo} is not a repository's name: {error}") from error
    api = huggingface_hub.HfApi()
    try:
        user = request(api.whoami)["name"]
        full_name = repo if "/" in repo else f"{user}/{repo}"
        files = request(lambda: _list_files(api, full_name))
    except ConnectionError as error:
        raise refusal(error, f"Cannot sign in to the Hugging Face Hub ({error}). Run `hf auth login`.") from error
    if format == "hf" and PEFT_CONFIG in files:
        raise _mixed_repository(repo, "an adapter", PEFT_CONFIG)
    if format == "peft" and "config.json" in files:
        raise _mixed_repository(repo, "a whole model", "config.json")


def push(export: Path, repo: str) -> str:
    """Uploads an export, and returns the repository's URL. A new repository is private."""
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repo, private=True, exist_ok=True)
        if export.is_dir():
            api.upload_folder(repo_id=url.repo_id, folder_path=export, delete_patterns=_list_stale(export) or None)
        else:
            api.upload_file(repo_id=url.repo_id, path_or_fileobj=export, path_in_repo=export.name)
    except Exception as error:  # the client raises both its own errors and those of its HTTP library
        error_class = Outage if is_transient(error) else UserError
        raise error_class(
            f"The upload to {repo} failed: {str(error).strip()[:300]}\n"
            f"The export is complete. Try again with: hf upload --private {repo} {shlex.quote(str(export))}"
        ) from error
    return str(url)


def _mixed_repository(repo: str, content: str, file: str) -> UserError:
    return UserError(
        f"{repo} holds {content}. transformers applies an adapter that it finds beside a model, so one repository "
        f"cannot hold both. Push to another repository, or delete {file} and its weights from this one."
    )


def _list_files(api: huggingface_hub.HfApi, repo: str) -> list[str]:
    try:
        return api.list_repo_files(repo)
    except RepositoryNotFoundError:
        return []


def _list_stale(export: Path) -> list[str]:
    patterns = []
    if (export / "config.json").is_file():
        patterns += _STALE_WEIGHTS
    if (export / "tokenizer.json").is_file():
        patterns += _STALE_TOKENIZER
    return patterns
