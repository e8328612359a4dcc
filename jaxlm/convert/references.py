"""Opens whatever a user may give as a model: a run, a Hugging Face folder, a Hub id, a file or a model in memory."""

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
from jaxlm.convert.hf import METADATA_FILES, open_hugging_face
from jaxlm.convert.stored import Adapter, StoredModel, override_config
from jaxlm.convert.token_rows import with_tokenizer
from jaxlm.errors import UserError
from jaxlm.files import expand_home, read_json, read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.models.adapters import LoraLinear, TokenRows
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import FROZEN_MODELS, build_model
from jaxlm.models.layers import Embedding, Linear
from jaxlm.models.weights import AdapterVariable, weights_of
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import is_remote
from jaxlm.runs.retention import Step
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.loading import load_tokenizer, require_within_vocabulary

log = logging.getLogger(__name__)

IN_MEMORY = "The model in memory"
"""What messages call a model that has no path."""
# Naming one of these files in a transformers folder opens the folder's model, without any adapter beside it.
_FOLDER_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json")


def open_model(
    ref: str | Path | LanguageModel,
    step: Step = None,
    tokenizer: str | Path | Tokenizer | None = None,
    overrides: Mapping[str, object] | None = None,
    adapter: str | Path | None = None,
    *,
    warn: bool = True,
) -> StoredModel:
    """Opens a model without reading its weights. The arguments are those of `jaxlm.load`.

    With `warn`, an override that has no effect is logged. Training turns that off and does its own check.
    """
    overrides = {name.removeprefix("model.").replace("-", "_"): value for name, value in (overrides or {}).items()}
    if isinstance(ref, str | Path):
        step = updated(Config(), {"from_step": step}).from_step  # checks the step, which may be given as text
        model = _open_stored(str(ref), step, overrides)
    elif not isinstance(ref, LanguageModel):
        raise UserError(f"A model is a path, a URL, a Hub id or what jaxlm.load returns, not a {type(ref).__name__}.")
    elif step is not None:
        raise UserError(f"step {step} chooses a checkpoint of a run, but this model is in memory. Leave it out.")
    else:
        model = _open_in_memory(ref, overrides)
        ref = IN_MEMORY

    if warn and not model.own_model:
        for name in overrides:
            if not model.config.reads(name):
                log.warning("model.%s does nothing for this %s model.", name, model.config.model_type)
    if adapter is not None:
        model = _with_adapter(model, str(ref), str(adapter), overrides)
    if model.tokenizer is not None:
        model = dataclasses.replace(model, tokenizer=model.tokenizer.cut_to(model.config.vocab_size))
    if tokenizer is not None:
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = load_tokenizer(str(tokenizer))
        model = with_tokenizer(model, tokenizer, ref)
    if model.tokenizer is not None:
        require_within_vocabulary(model.tokenizer, model.config.vocab_size)
    return model


def open_adapter(ref: str, config: ModelConfig) -> Adapter:
    """Opens a run that trained an adapter, a PEFT folder or Hub id, or a soft prompt's file."""
    is_run = is_remote(ref) or RunFolder(expand_home(ref)).is_run()
    if not is_run:
        return read_adapter(folder_of(ref, ("adapter_*", "*soft_prompt.pt", *METADATA_FILES)), config)
    adapter = open_run(ref, None, {}).adapter
    if adapter is None:
        raise UserError(f"{ref} trained a whole model, and no adapter. Give it as the MODEL.")
    return adapter


# Folders and files


def _open_stored(ref: str, step: Step, overrides: Mapping[str, object]) -> StoredModel:
    if is_remote(ref):
        return open_run(ref, step, overrides)
    path = folder_of(ref, (*METADATA_FILES, PEFT_CONFIG))
    if RunFolder(path).is_run():
        return open_run(str(path), step, overrides)
    if step is not None:
        raise UserError(f"--step {step} chooses a checkpoint of a run folder, but {ref} is not one. Leave it out.")
    if path.is_file():
        return _open_single_file(ref, path, overrides)
    if (path / PEFT_CONFIG).is_file():
        return _open_peft(ref, path, overrides)
    if (path / "config.json").is_file():
        return open_hugging_face(ref, path, overrides)
    run = path.parent.parent
    if path.parent.name == "checkpoints" and RunFolder(run).is_run():
        raise UserError(f"{ref} is one checkpoint of a run. Give the run, as {run} --step {path.name}.")
    raise UserError(f"{ref} has no config.json. Give a run folder, a Hugging Face model, or a PyTorch file itself.")


def _open_single_file(ref: str, file: Path, overrides: Mapping[str, object]) -> StoredModel:
    if file.suffix.lower() == ".gguf":
        raise UserError(f"{ref} is GGUF, which jaxlm writes but does not read. Give the model that it was made from.")
    folder = file.parent
    if not _was_saved_by_transformers(folder):
        return open_file(file, overrides)
    if file.name in _FOLDER_WEIGHTS:
        return open_hugging_face(str(folder), folder, overrides)

    model = open_file(file, overrides)
    generation_config = read_json_if_any(folder / "generation_config.json")
    fields = dict(overrides)
    if generation_config.get("eos_token_id") is not None:
        fields.setdefault("eos_token_id", generation_config["eos_token_id"])
    return dataclasses.replace(model, config=updated(model.config, fields), generation_config=generation_config)


def _was_saved_by_transformers(folder: Path) -> bool:
    try:
        return "transformers_version" in read_json(folder / "config.json")
    except UserError:  # `open_file` warns of a config.json that cannot be read
        return False


# Adapters


def _open_peft(ref: str, folder: Path, overrides: Mapping[str, object]) -> StoredModel:
    """Opens an adapter on the base that transformers would use: a model in the same local folder, or the named one."""
    has_weights = any((folder / name).is_file() for name in (*_FOLDER_WEIGHTS, "pytorch_model.bin"))
    if expand_home(ref).exists() and (folder / "config.json").is_file() and has_weights:
        log.info("%s holds an adapter beside the model. The adapter is applied, as in transformers.", ref)
        return _with_adapter(open_hugging_face(ref, folder, overrides), ref, ref, overrides)

    remedy = "Give the base as MODEL, and this as --adapter."
    peft_config = read_json(folder / PEFT_CONFIG)
    base = peft_config.get("base_model_name_or_path")
    if not base or expand_home(base).resolve() == folder.resolve():
        raise UserError(f"{ref} is an adapter that names no base. {remedy}")
    if peft_config.get("revision") and not expand_home(base).exists():
        base = f"{base}@{peft_config['revision']}"
    try:
        model = _open_stored(base, None, overrides)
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
            f"{ref} already includes LoRA, which {adapter_ref} could either replace or be added to. To replace it, "
            "give its base as the MODEL. To keep both, export it merged first, and give the export."
        )
    model = with_trained_config(model, adapter, adapter_ref, overrides)
    # From here on, this model is the adapter's base, and its `changes` include the adapter's.
    adapter = adapter._replace(find_base=functools.partial(name_for_peft, model, adapter.weights), changes=())
    model = apply_adapter(model, adapter, adapter_ref)
    model = with_adapter_settings(model, adapter, adapter_ref)
    sentences = (*model.lineage.sentences, f"It includes the adapter {quote_source(adapter_ref)}.")
    return dataclasses.replace(model, lineage=model.lineage._replace(sentences=sentences))


def _is_same_adapter(one: Adapter, other: Adapter) -> bool:
    if one.scale != other.scale or one.weights.keys() != other.weights.keys():
        return False
    return all(np.array_equal(array, other.weights[name]) for name, array in one.weights.items())


# Models in memory


def _open_in_memory(model: LanguageModel, overrides: Mapping[str, object]) -> StoredModel:
    other_models = ("ensemble.", FROZEN_MODELS)
    arrays = {name: array for name, array in weights_of(model).items() if not name.startswith(other_models)}
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays.values()):
        raise UserError("This model has shapes and no values yet. Take one from jaxlm.load, or a callback's run.model.")
    adapter_weights = {name: np.asarray(arrays[name]) for name in weights_of(model, AdapterVariable)}
    for name in adapter_weights:
        if not is_whole_weight(name):
            del arrays[name]
    weights = bridge.LazyTensors({name: functools.partial(np.asarray, array) for name, array in arrays.items()})

    is_built_in = _describe_modules(model) == _describe_modules(build_model(model.config))
    stored = StoredModel(
        config=override_config(model.config, overrides),
        tokenizer=None,
        read=lambda: weights,
        generation_config=json.loads(model.provenance.generation_config),
        data=model.provenance.data,
        own_model=None if is_built_in else "changed modules",
    )
    if not adapter_weights:
        return stored
    scales = (module.scale for _, module in nnx.iter_modules(model) if isinstance(module, LoraLinear))
    return apply_adapter(stored, Adapter(adapter_weights, scale=next(scales, 1.0)), "in memory")


def _describe_modules(model: LanguageModel) -> dict[tuple[Hashable, ...], object]:
    """Returns each module's class and scalar attributes, by its path. An adapter makes no difference to the result."""
    descriptions: dict[tuple[Hashable, ...], object] = {}
    for path, module in nnx.iter_modules(model):
        if path and path[0] in ("prompt", "ensemble", "frozen_models"):
            continue
        if type(module) in (Linear, LoraLinear, Embedding, TokenRows):
            descriptions[path] = "matrix"
        else:
            scalars = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
            descriptions[path] = (type(module), scalars)
    return descriptions
