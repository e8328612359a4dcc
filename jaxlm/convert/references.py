"""Opens anything that holds a model: a run, here or remote, a Hugging Face folder, a Hub id, a file or a module.

Takes a model in memory for a stored one.
"""

import dataclasses
import functools
import json
import logging
from collections.abc import Hashable, Mapping
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import bridge
from jaxlm.config import Config, ModelConfig, updated
from jaxlm.convert.adapters import (
    PEFT_CONFIG,
    apply_adapter,
    is_whole_weight,
    read_adapter,
    with_adapter_settings,
    with_trained_config,
)
from jaxlm.convert.cards import quote_source
from jaxlm.convert.from_run import name_for_peft, open_run
from jaxlm.convert.from_torch import open_file
from jaxlm.convert.hf import DESCRIPTION, open_hugging_face
from jaxlm.convert.stored import Adapter, StoredModel, override_config
from jaxlm.convert.token_rows import with_tokenizer
from jaxlm.errors import UserError
from jaxlm.files import expand_home, read_json, read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.models.adapters import LoraLinear, TokenRows
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import FROZEN_MODELS, build_model
from jaxlm.models.layers import Embedding, Linear
from jaxlm.models.weights import Adapting, weights_of
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import is_remote
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer, require_fit

log = logging.getLogger(__name__)


def open_live(model: LanguageModel, overrides: Mapping[str, object]) -> StoredModel:
    others = ("ensemble.", FROZEN_MODELS)
    arrays = {name: array for name, array in weights_of(model).items() if not name.startswith(others)}
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays.values()):
        raise UserError("This model has shapes and no values yet. Take one from jaxlm.load, or a callback's run.model.")
    adapting = {name: np.asarray(arrays[name]) for name in weights_of(model, Adapting)}
    arrays = {name: x for name, x in arrays.items() if name not in adapting or is_whole_weight(name)}
    tensors = bridge.LazyTensors({name: functools.partial(np.asarray, array) for name, array in arrays.items()})
    is_built_in = _describe_modules(model) == _describe_modules(build_model(model.config))
    stored = StoredModel(
        override_config(model.config, overrides),
        tokenizer=None,
        read=lambda: tensors,
        generation_config=json.loads(model.provenance.generation_config),
        data=model.provenance.data,
        own_model=None if is_built_in else "changed modules",
    )
    if not adapting:
        return stored
    scales = (module.scale for _, module in nnx.iter_modules(model) if isinstance(module, LoraLinear))
    return apply_adapter(stored, Adapter(adapting, next(scales, 1.0)), "in memory")


def _describe_modules(model: LanguageModel) -> dict[tuple[Hashable, ...], object]:
    """The class and the plain settings of each module, an adapter aside."""

    def describe(module: nnx.Module) -> object:
        if type(module) in (Linear, LoraLinear, Embedding, TokenRows):
            return "matrix"
        return type(module), {name: x for name, x in vars(module).items() if isinstance(x, int | float | str)}

    return {
        path: describe(module)
        for path, module in nnx.iter_modules(model)
        if path[:1] not in [("prompt",), ("ensemble",), ("frozen_models",)]
    }


IN_MEMORY = "The model in memory"
_FOLDERS_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json")


def open_model(
    ref: str | Path | LanguageModel,
    step: Step = None,
    tokenizer: str | Path | Tokenizer | None = None,
    overrides: Mapping[str, object] | None = None,
    adapter: str | Path | None = None,
    *,
    warn: bool = True,
) -> StoredModel:
    """`warn`: whether to name the overrides that do nothing. A run does that itself, for all its settings."""
    overrides = {name.removeprefix("model.").replace("-", "_"): value for name, value in (overrides or {}).items()}
    if isinstance(ref, str | Path):
        model = _open(str(ref), updated(Config(), {"from_step": step}).from_step, overrides)
    elif not isinstance(ref, LanguageModel):
        raise UserError(f"A model is a path, a URL, a Hub id or what jaxlm.load gives, and not a {type(ref).__name__}.")
    elif step is not None:
        raise UserError(f"step {step} chooses a checkpoint of a run, and this model is in memory. Leave it out.")
    else:
        model, ref = open_live(ref, overrides), IN_MEMORY
    for name in overrides if warn else ():
        if not (model.config.reads(name) or model.own_model):
            log.warning("model.%s does nothing for this %s model.", name, model.config.model_type)
    if adapter is not None:
        model = _with_adapter(model, str(ref), str(adapter), overrides)
    if model.tokenizer is not None:
        model = dataclasses.replace(model, tokenizer=model.tokenizer.cut_to(model.config.vocab_size))
    if tokenizer is not None:
        named = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(str(tokenizer))
        model = with_tokenizer(model, named, ref)
    if model.tokenizer is not None:
        require_fit(model.tokenizer, model.config.vocab_size)
    return model


def open_adapter(ref: str, config: ModelConfig) -> Adapter:
    """From a run that trained one, a PEFT folder or Hub id, or a soft prompt's file."""
    if not (is_remote(ref) or RunFolder(expand_home(ref)).is_run()):
        return read_adapter(folder_of(ref, ("adapter_*", "*soft_prompt.pt", *DESCRIPTION)), config)
    if (adapter := open_run(ref, None, {}).adapter) is None:
        raise UserError(f"{ref} trained a whole model, and no adapter. Give it as the MODEL.")
    return adapter


def _open(ref: str, step: Step, overrides: Mapping[str, object]) -> StoredModel:
    path = None if is_remote(ref) else folder_of(ref, (*DESCRIPTION, PEFT_CONFIG))
    if path is None or RunFolder(path).is_run():
        return open_run(str(path or ref), step, overrides)
    if step is not None:
        raise UserError(f"--step {step} chooses a checkpoint of a run folder, and {ref} is not one. Leave it out.")
    if path.suffix.lower() == ".gguf" and path.is_file():
        raise UserError(f"{ref} is GGUF, which jaxlm writes but does not read. Give the model that it was made from.")
    if path.is_file():
        if not _is_of_transformers(path.parent):
            return open_file(path, overrides)
        if path.name not in _FOLDERS_WEIGHTS:
            return _with_generation_config(open_file(path, overrides), path.parent, overrides)
        return open_hugging_face(str(path.parent), path.parent, overrides)
    if (path / PEFT_CONFIG).is_file():
        # transformers takes the base from the folder itself only if that is local and holds a model.
        if not (expand_home(ref).exists() and (path / "config.json").is_file() and _has_weights(path)):
            return _open_peft(ref, path, overrides)
        log.info("%s holds an adapter beside the model, which is applied, as in transformers.", ref)
        return _with_adapter(open_hugging_face(ref, path, overrides), ref, ref, overrides)
    if (path / "config.json").is_file():
        return open_hugging_face(ref, path, overrides)
    run = path.parent.parent
    if path.parent.name == "checkpoints" and RunFolder(run).is_run():
        raise UserError(f"{ref} is one checkpoint of a run. Give the run, as {run} --step {path.name}.")
    raise UserError(f"{ref} has no config.json. Give a run folder, a Hugging Face model, or a PyTorch file itself.")


def _has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*_FOLDERS_WEIGHTS, "pytorch_model.bin"))


def _with_generation_config(model: StoredModel, folder: Path, overrides: Mapping[str, object]) -> StoredModel:
    generation = read_json_if_any(folder / "generation_config.json")
    ends = {"eos_token_id": generation["eos_token_id"]} if generation.get("eos_token_id") is not None else {}
    return dataclasses.replace(model, config=updated(model.config, {**ends, **overrides}), generation_config=generation)


def _is_of_transformers(folder: Path) -> bool:
    try:
        return "transformers_version" in read_json(folder / "config.json")
    except UserError:  # then it is not the weights' own, and `open_file` says so
        return False


def _open_peft(ref: str, folder: Path, overrides: Mapping[str, object]) -> StoredModel:
    """An adapter, on the base that it names."""
    peft, remedy = read_json(folder / PEFT_CONFIG), "Give the base as MODEL, and this as --adapter."
    base = peft.get("base_model_name_or_path")
    if not base or expand_home(base).resolve() == folder.resolve():
        raise UserError(f"{ref} is an adapter that names no base. {remedy}")
    base += f"@{peft['revision']}" if peft.get("revision") and not expand_home(base).exists() else ""
    try:
        model = _open(base, None, overrides)
    except UserError as error:
        raise UserError(f"{ref} is an adapter whose base cannot be opened. {error}\n{remedy}") from error
    return _with_adapter(model, base, ref, overrides)


def _with_adapter(model: StoredModel, ref: str, adapter_ref: str, overrides: Mapping[str, object]) -> StoredModel:
    if model.prompt is not None:
        raise UserError(f"{ref} has a soft prompt, and takes no second adapter. Give its base as the MODEL.")
    adapter = open_adapter(adapter_ref, model.config)
    if model.adapter is not None:
        if _is_same_adapter(model.adapter, adapter):
            return model
        raise UserError(
            f"{ref} includes LoRA of its own, which {adapter_ref} could replace or go on top of. To replace it, give "
            "its base as the MODEL. To keep both, export it merged first, and give that."
        )
    model = with_trained_config(model, adapter, adapter_ref, overrides)
    adapter = adapter._replace(base=functools.partial(name_for_peft, model, adapter.weights), changes=())
    model = with_adapter_settings(apply_adapter(model, adapter, adapter_ref), adapter, adapter_ref)
    added = f"It includes the adapter {quote_source(adapter_ref)}."
    return dataclasses.replace(model, lineage=model.lineage._replace(sentences=(*model.lineage.sentences, added)))


def _is_same_adapter(one: Adapter, other: Adapter) -> bool:
    if one.scale != other.scale or one.weights.keys() != other.weights.keys():
        return False
    return all(np.array_equal(array, other.weights[name]) for name, array in one.weights.items())
