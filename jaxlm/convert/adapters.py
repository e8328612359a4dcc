"""Reads and writes adapters, as PEFT folders and `soft_prompt.pt` files, and applies them to a model.

jaxlm reads LoRA, rank-stabilised LoRA and DoRA on any matrix, including the embedding and the head. It follows
`rank_pattern`, `alpha_pattern`, `modules_to_save` and `trainable_token_indices`. As in PEFT, tensors that the config
does not target are skipped. These are refused:

- an unknown option;
- an initialisation that changes the base model (PiSSA, OLoRA, LoftQ), unless PEFT converted the adapter on saving it;
- an adapter that was trained on fewer layers, or with different ids for the model's tokens;
- a second adapter on a model that already has one.

An export includes a model card, the tokenizer, and a `generation_config.json` with the tokens that end a turn. It names
its base model if that is on the Hub, or in a Hugging Face folder that still has the same weights. If the vocabulary
grew, load the export with `AutoPeftModelForCausalLM`, which resizes the base. PEFT cannot change the base's RoPE or
reorder its token rows, so a run that did either can only be exported merged.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import bridge
from bridge.files.safetensors_files import write_safetensors_file
from jaxlm.config import ModelConfig, updated
from jaxlm.console import abridge
from jaxlm.convert.cards import write_adapter_card
from jaxlm.convert.hf import write_generation_config
from jaxlm.convert.stored import (
    EMBEDDING,
    HEAD,
    Adapter,
    StoredModel,
    Tensors,
    grow_vocabulary,
    list_changes,
    map_tensors,
    override_config,
    translate_errors,
    untie_head,
)
from jaxlm.errors import UserError
from jaxlm.files import json_bytes, read_json, read_json_if_any
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.tokenizer.base import Tokenizer, name_templates
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.loading import read_settings, tokenizer_in

log = logging.getLogger(__name__)

PEFT_CONFIG = "adapter_config.json"
PROMPT_FILES = {PROMPT: "soft_prompt.pt", PROMPT_START: "init_soft_prompt.pt"}
_PEFT_WEIGHTS = "adapter_model.safetensors"


# Reading


def read_adapter(path: Path, config: ModelConfig) -> Adapter:
    """Reads a PEFT folder, a soft prompt's file, or a folder that holds a `soft_prompt.pt`."""
    if (path / PEFT_CONFIG).is_file():
        return _read_peft(path, config)
    if path.is_file() and path.with_name(PEFT_CONFIG).is_file():
        raise UserError(f"{path} is only a part of a PEFT adapter. Give its folder, {path.parent}.")
    file = path / PROMPT_FILES[PROMPT] if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} holds no adapter. Give a run that trained one, a PEFT folder, or a soft_prompt.pt.")
    weights = {PROMPT: _read_prompt(file)}
    initial_file = file.with_name(PROMPT_FILES[PROMPT_START])
    if file.name == PROMPT_FILES[PROMPT] and initial_file.is_file():
        weights[PROMPT_START] = _read_prompt(initial_file)
    return Adapter(weights)


def _read_peft(folder: Path, config: ModelConfig) -> Adapter:
    with translate_errors(folder):
        if (folder / _PEFT_WEIGHTS).exists():
            tensors = bridge.read_safetensors(folder / _PEFT_WEIGHTS)
        elif (folder / "adapter_model.bin").exists():
            tensors = bridge.read_torch(folder / "adapter_model.bin")
        else:
            raise UserError(f"{folder} has no {_PEFT_WEIGHTS}. Download or copy the adapter again.")
        weights, scale = bridge.adapter_from_peft(read_json(folder / PEFT_CONFIG), tensors, dataclasses.asdict(config))
    stated_ends = read_json_if_any(folder / "generation_config.json").get("eos_token_id")
    end_ids = updated(ModelConfig(), {"eos_token_id": stated_ends}).eos_token_id  # checks them, and makes a tuple
    template = name_templates(read_settings(folder).get("chat_template")).get("default")
    return Adapter(weights, scale, tokenizer=tokenizer_in(folder), chat_template=template, end_ids=end_ids)


def _read_prompt(file: Path) -> np.ndarray:
    with translate_errors(file):
        content = bridge.read_torch(file)
    if isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    is_matrix = isinstance(content, np.ndarray) and content.ndim == 2 and content.size > 0
    if not is_matrix or "float" not in content.dtype.name:
        raise UserError(f"{file} is not a soft prompt. It must hold one matrix of floats, alone or under `weight`.")
    return content.astype(np.float32)


# Applying an adapter's weights


def apply_adapter(model: StoredModel, adapter: Adapter, ref: object) -> StoredModel:
    """Returns the adapted model. LoRA is merged into each weight as it is read, in float32. A prompt stays separate."""
    model = dataclasses.replace(model, adapter=adapter, read_training_state=lambda: None)
    if PROMPT in adapter.weights:
        _require_prompt_fits(adapter.weights[PROMPT], model.config, ref)
        return model

    model = grow_vocabulary(model, _vocabulary_size(adapter.weights))
    if model.config.causal and any(name.startswith("lm_head.") for name in adapter.weights):
        model = untie_head(model)

    def read() -> Tensors:
        base = model.read()
        for name in adapter.weights:
            module = name.rpartition(".")[0]
            if f"{module}.weight" not in base:
                raise UserError(f"The adapter {ref} was made for another model: this one has no place for {name}.")
        return map_tensors(base, lambda name, array: _merge(name, array, adapter, ref))

    trained_rows = range(model.config.vocab_size)
    if EMBEDDING not in adapter.weights:
        trained_rows = adapter.weights.get("embed_tokens.ids", np.empty(0)).tolist()
    new_tokens = tuple(sorted(set(model.new_tokens).difference(trained_rows)))
    return dataclasses.replace(model, read=read, pinned=None, new_tokens=new_tokens)


def is_whole_weight(name: str) -> bool:
    """Returns whether an adapter's tensor replaces one of the model's tensors entirely."""
    return name.endswith((".weight", ".bias")) and name != PROMPT


def _require_prompt_fits(prompt: np.ndarray, config: ModelConfig, ref: object) -> None:
    length, width = prompt.shape
    if width != config.hidden_size or length >= config.max_position_embeddings:
        raise UserError(
            f"The prompt {ref} is {length} vectors of width {width}, but the model has a width of "
            f"{config.hidden_size} and a context of {config.max_position_embeddings}. Use the model it was made for."
        )


def _vocabulary_size(weights: Tensors) -> int:
    """Returns the number of token rows that an adapter needs. It may have been trained with tokens its base lacks."""
    size = 0
    for name in weights:
        if name in (EMBEDDING, HEAD):
            size = max(size, len(weights[name]))
        elif name.endswith(".ids"):
            size = max(size, int(weights[name].max(initial=0)) + 1)
    return size


def _merge(name: str, original: np.ndarray, adapter: Adapter, ref: object) -> np.ndarray:
    """Applies whatever the adapter has for one tensor: a replacement, LoRA, DoRA's magnitudes and token rows."""
    module, _, part = name.rpartition(".")

    def require_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise UserError(f"The adapter {ref} was made for a model of other sizes: its {module} does not fit.")

    weight = adapter.weights.get(name, original).astype(np.float32)
    require_shape(weight.shape, original.shape)
    if part != "weight":
        return weight

    if f"{module}.lora_A" in adapter.weights:
        lora_a = adapter.weights[f"{module}.lora_A"].astype(np.float32)
        lora_b = adapter.weights[f"{module}.lora_B"].astype(np.float32)
        require_shape((lora_b.shape[0], lora_a.shape[1]), weight.shape)
        weight += np.float32(adapter.scale) * (lora_b @ lora_a)
    magnitude = adapter.weights.get(f"{module}.magnitude")
    if magnitude is not None:
        axis = 0 if len(magnitude) == 1 else 1
        weight *= magnitude.astype(np.float32) / np.linalg.norm(weight, axis=axis, keepdims=True)
    rows = adapter.weights.get(f"{module}.rows")
    if rows is not None:
        require_shape(rows.shape[1:], weight.shape[1:])
        weight[adapter.weights[f"{module}.ids"]] = rows
    return weight


# Applying an adapter's settings


def with_trained_config(
    model: StoredModel, adapter: Adapter, ref: object, overrides: Mapping[str, object]
) -> StoredModel:
    """Repeats the changes that the adapter's run made to its base's config, such as RoPE scaling for a long context."""
    trained = adapter.config
    if trained is None:
        return model
    fields = [name for name in adapter.changes if name != "tokenizer"]
    if any(map(_is_rope_field, fields)):  # RoPE's fields make sense only together
        fields += filter(_is_rope_field, vars(trained))
        fields.append("max_position_embeddings")
    config = override_config(model.config, {name: getattr(trained, name) for name in fields if name not in overrides})

    if PROMPT not in adapter.weights:  # a soft prompt is meant to work with other models too
        for name in list_changes(trained, config):
            if _is_rope_field(name) and name not in overrides:
                raise UserError(
                    f"The adapter {ref} was trained with {name} {getattr(trained, name)}, but this model has "
                    f"{getattr(config, name)}. Choose one with --set {name}=VALUE."
                )
    return dataclasses.replace(model, config=config, changes=(*model.changes, *list_changes(model.config, config)))


def with_adapter_settings(model: StoredModel, adapter: Adapter, ref: object) -> StoredModel:
    """Gives the model the adapter's data settings, tokenizer, chat template and end tokens."""
    tokenizer = None
    template = adapter.chat_template
    if adapter.tokenizer:
        tokenizer = _fit_tokenizer(adapter.tokenizer, model, adapter, ref)
        template = tokenizer.chat_template or template

    if tokenizer is None:
        tokenizer = model.tokenizer
        if tokenizer and template:
            tokenizer = tokenizer.with_chat_template(template)
    elif not template and model.tokenizer and model.tokenizer.extends(tokenizer):
        tokenizer = model.tokenizer  # the adapter's adds nothing to it

    end_ids = [*model.config.eos_token_id, *adapter.end_ids]
    if tokenizer and template:
        with contextlib.suppress(UserError):  # some templates end a turn without a special token
            end_ids += Chat(tokenizer).turn_ends
    config = dataclasses.replace(model.config, eos_token_id=tuple(dict.fromkeys(end_ids)))
    return dataclasses.replace(model, config=config, tokenizer=tokenizer, data=adapter.data or model.data)


def _is_rope_field(name: str) -> bool:
    return name.startswith("rope_")


def _fit_tokenizer(tokenizer: Tokenizer, model: StoredModel, adapter: Adapter, ref: object) -> Tokenizer:
    """Cuts the adapter's tokenizer to the model's rows, and checks that each row still stands for the same token."""
    rows = model.config.vocab_size
    tokenizer = tokenizer.cut_to(rows)
    head = EMBEDDING if model.config.tie_word_embeddings else HEAD
    replaces_all_rows = EMBEDDING in adapter.weights and head in adapter.weights
    if model.tokenizer and not replaces_all_rows:
        replaced = set(adapter.weights.get("embed_tokens.ids", np.empty(0)).tolist())
        for spelling, token in model.tokenizer.vocabulary.items():
            may_be_renamed = model.tokenizer.is_added(token) or token in replaced
            if not may_be_renamed and tokenizer.spell(token) not in (spelling, ""):
                raise UserError(
                    f"The adapter {ref} was trained with another tokenizer than the model's: its id {token} is "
                    f"{tokenizer.spell(token)!r} instead of {spelling!r}. Use the model that it was trained on."
                )
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer of the adapter {ref} has {tokenizer.vocab_size} tokens, but neither the adapter nor the "
            f"model has rows beyond {rows}. Use the resized model that it was trained on."
        )
    return tokenizer


# Writing


def require_unchanged(changes: Sequence[str]) -> None:
    """Refuses an export to PEFT if the base model was changed, since PEFT loads the base just as it is stored."""
    if changes:
        raise UserError(
            f"This adapter's model has another {abridge(list(dict.fromkeys(changes)))} than its base. A PEFT folder "
            "cannot record that, so it would load as a different model. Export it merged, with --format hf."
        )


def write_peft(model: StoredModel, folder: Path, title: str) -> None:
    adapter = model.adapter
    assert adapter is not None
    require_unchanged([*model.changes, *adapter.changes])
    base = adapter.find_base()
    revision = ""
    if base is None:
        log.warning(
            "The export names no base model, as transformers could not load an exact copy. Export the base too."
        )
    elif not Path(base).is_absolute():
        base, _, revision = base.partition("@")
    peft_config, tensors = bridge.adapter_to_peft(
        adapter.weights, adapter.scale, dataclasses.asdict(model.config), base
    )
    peft_config["revision"] = revision or None

    folder.mkdir()
    write_safetensors_file(tensors, folder / _PEFT_WEIGHTS)
    (folder / PEFT_CONFIG).write_bytes(json_bytes(peft_config))
    write_generation_config(model, folder)
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    write_adapter_card(model, title, base, folder)
