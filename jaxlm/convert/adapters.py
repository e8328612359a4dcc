"""Adapters on disk: PEFT's folders and `soft_prompt.pt`, and what one does to a stored model.

LoRA, rank-stabilised LoRA and DoRA are read, on any matrix, the embedding and the head among them. So are patterns of
rank and alpha, `modules_to_save` and `trainable_token_indices`. Tensors that the config does not target are skipped, as
in PEFT. These are refused:

- an unknown option, and starts that change the base (PiSSA, OLoRA, LoftQ), which PEFT can convert on saving;
- an adapter that was trained on fewer layers, or with other ids for the model's tokens;
- a second adapter on a model that has one.

An export holds the tokenizer, and a `generation_config.json` with the tokens that end a turn. It names its base if that
is a Hub model, or a Hugging Face folder that still has the same weights. If the vocabulary grew, load it with
`AutoPeftModelForCausalLM`, which resizes the base. PEFT cannot change its base's RoPE or move its rows, so a run that
did is refused, and exports merged.
"""

import contextlib
import dataclasses
import functools
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import bridge
from jaxlm.config import ModelConfig, updated
from jaxlm.console import abridge
from jaxlm.convert.hf import write_generation_config
from jaxlm.convert.stored import (
    Adapter,
    StoredModel,
    Tensors,
    grow_vocabulary,
    list_changes,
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


def read_adapter(path: Path, config: ModelConfig) -> Adapter:
    if (path / PEFT_CONFIG).is_file():
        safe, pickled = path / "adapter_model.safetensors", path / "adapter_model.bin"
        if not (safe.exists() or pickled.exists()):
            raise UserError(f"{path} has no {safe.name}. Download or copy the adapter again.")
        with translate_errors(path):
            tensors = bridge.read_safetensors(safe) if safe.exists() else bridge.read_torch(pickled)
            weights, scale = bridge.adapter_from_peft(
                read_json(path / PEFT_CONFIG), tensors, dataclasses.asdict(config)
            )
        ends = read_json_if_any(path / "generation_config.json").get("eos_token_id")
        template = name_templates(read_settings(path).get("chat_template")).get("default")
        end_ids = updated(ModelConfig(), {"eos_token_id": ends}).eos_token_id
        return Adapter(weights, scale, tokenizer=tokenizer_in(path), chat_template=template, end_ids=end_ids)
    if path.is_file() and path.with_name(PEFT_CONFIG).is_file():
        raise UserError(f"{path} is only a part of a PEFT adapter. Give its folder, {path.parent}.")
    file = path / PROMPT_FILES[PROMPT] if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} holds no adapter. Give a run that trained one, a PEFT folder, or a soft_prompt.pt.")
    weights = {PROMPT: _read_prompt(file)}
    start = file.with_name(PROMPT_FILES[PROMPT_START])
    if file.name == PROMPT_FILES[PROMPT] and start.is_file():
        weights[PROMPT_START] = _read_prompt(start)
    return Adapter(weights)


def apply_adapter(model: StoredModel, adapter: Adapter, ref: object) -> StoredModel:
    """LoRA is merged into the weights as they are read, in float32. A prompt stays beside them."""
    config = model.config
    if PROMPT in adapter.weights:
        length, width = adapter.weights[PROMPT].shape
        if width != config.hidden_size or length >= config.max_position_embeddings:
            raise UserError(
                f"The prompt {ref} is {length} vectors of width {width}, but the model has the width "
                f"{config.hidden_size} and a context of {config.max_position_embeddings}."
            )
        return dataclasses.replace(model, adapter=adapter, training=lambda: None)

    weights = adapter.weights
    model = grow_vocabulary(model, _count_rows(weights))
    if config.causal and any(name.startswith("lm_head.") for name in weights):
        model = untie_head(model)

    def merge(base: Tensors, name: str) -> np.ndarray:
        original, (module, _, part) = base[name], name.rpartition(".")
        weight = weights.get(name, original).astype(np.float32)
        a, b, rows = (weights.get(f"{module}.{x}") if part == "weight" else None for x in ("lora_A", "lora_B", "rows"))
        fits = weight.shape == original.shape and (rows is None or rows.shape[1:] == weight.shape[1:])
        if not fits or (a is not None and b is not None and weight.shape != (len(b), a.shape[1])):
            raise UserError(f"The adapter {ref} was made for a model of other sizes: its {module} does not fit.")
        if a is not None and b is not None:
            weight += np.float32(adapter.scale) * (b.astype(np.float32) @ a.astype(np.float32))
        if part == "weight" and (magnitude := weights.get(f"{module}.magnitude")) is not None:
            axis = 0 if len(magnitude) == 1 else 1
            weight *= magnitude.astype(np.float32) / np.linalg.norm(weight, axis=axis, keepdims=True)
        if rows is not None:
            weight[weights[f"{module}.ids"]] = rows
        return weight

    def read() -> Tensors:
        base = model.read()
        if unknown := [name for name in weights if f"{name.rpartition('.')[0]}.weight" not in base]:
            raise UserError(f"The adapter {ref} was made for another model: this one has no place for {unknown[0]}.")
        return bridge.LazyTensors({name: functools.partial(merge, base, name) for name in base})

    return dataclasses.replace(model, read=read, adapter=adapter, training=lambda: None, pinned=None)


def is_whole_weight(name: str) -> bool:
    """Whether an adapter's tensor takes the place of one of the model's."""
    return name.endswith((".weight", ".bias")) and name != PROMPT


def _count_rows(weights: Tensors) -> int:
    """The vocabulary that an adapter needs. It may have been trained with tokens that its base lacks."""
    whole = [len(weights[name]) for name in ("embed_tokens.weight", "lm_head.weight") if name in weights]
    return max(
        [*whole, *(int(weights[name].max(initial=0)) + 1 for name in weights if name.endswith(".ids"))], default=0
    )


def with_trained_config(
    model: StoredModel, adapter: Adapter, ref: object, overrides: Mapping[str, object]
) -> StoredModel:
    """With what the adapter's run changed in its base's config, such as the RoPE of a longer context."""
    trained = adapter.config
    if trained is None:
        return model
    taken = {name: getattr(trained, name) for name in adapter.changes if name != "tokenizer"}
    if any(name.startswith("rope_") for name in taken):
        taken |= {name: value for name, value in vars(trained).items() if name.startswith("rope_")}
        taken["max_position_embeddings"] = trained.max_position_embeddings
    config = override_config(model.config, {name: value for name, value in taken.items() if name not in overrides})
    others = [name for name in list_changes(trained, config) if name.startswith("rope_") and name not in overrides]
    if others and PROMPT not in adapter.weights:  # a prompt is meant to go before other models too
        name = others[0]
        raise UserError(
            f"The adapter {ref} was trained with {name} {getattr(trained, name)}, and this model has "
            f"{getattr(config, name)}. Say which holds, with --set {name}=VALUE."
        )
    return dataclasses.replace(model, config=config, changes=(*model.changes, *list_changes(model.config, config)))


def with_adapter_settings(model: StoredModel, adapter: Adapter, ref: object) -> StoredModel:
    """With the data settings that the adapter was trained with, its chat template, and the token that ends a turn."""
    model, tokenizer = dataclasses.replace(model, data=adapter.data or model.data), adapter.tokenizer
    if tokenizer:
        tokenizer = _fit_tokenizer(tokenizer, model, adapter, ref)
    template = (tokenizer and tokenizer.chat_template) or adapter.chat_template
    if tokenizer is None or (not template and model.tokenizer and model.tokenizer.extends(tokenizer)):
        tokenizer = model.tokenizer.with_chat_template(template) if model.tokenizer and template else model.tokenizer
    ends = (*model.config.eos_token_id, *adapter.end_ids)
    with contextlib.suppress(UserError):  # a template may end a turn with no token
        ends += tuple(Chat(tokenizer).turn_ends if tokenizer and template else ())
    ends = tuple(dict.fromkeys(ends))
    return dataclasses.replace(model, tokenizer=tokenizer, config=dataclasses.replace(model.config, eos_token_id=ends))


def _fit_tokenizer(tokenizer: Tokenizer, model: StoredModel, adapter: Adapter, ref: object) -> Tokenizer:
    """The adapter's tokenizer may add tokens and rename added ones. Any other row has to mean what it did."""
    rows, own = model.config.vocab_size, model.tokenizer
    tokenizer = tokenizer.cut_to(rows)
    head = "embed_tokens.weight" if model.config.tie_word_embeddings else "lm_head.weight"
    brings_all_rows = "embed_tokens.weight" in adapter.weights and head in adapter.weights
    if own and not brings_all_rows:
        replaced = set(adapter.weights.get("embed_tokens.ids", np.empty(0)).tolist())
        for spelling, token in own.vocabulary.items():
            if tokenizer.spell(token) not in (spelling, "") and not own.is_added(token) and token not in replaced:
                raise UserError(
                    f"The adapter {ref} was trained with another tokenizer than the model's: its id {token} is "
                    f"{tokenizer.spell(token)!r}, and not {spelling!r}. Give it the model that it was trained on."
                )
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer of the adapter {ref} has {tokenizer.vocab_size} tokens, but neither it nor the model has "
            f"rows beyond {rows}. Give it the resized model that it was trained on."
        )
    return tokenizer


def require_unchanged(changes: Sequence[str]) -> None:
    """For an export to PEFT, which puts an adapter on its base as transformers loads that."""
    if changes:
        raise UserError(
            f"This adapter's model has another {abridge(list(dict.fromkeys(changes)))} than its base. A PEFT folder "
            "cannot say so, and would give another model. Export it merged, with --format hf."
        )


def write_peft(model: StoredModel, folder: Path) -> None:
    assert model.adapter is not None
    require_unchanged([*model.changes, *model.adapter.changes])
    weights, scale, base = model.adapter.weights, model.adapter.scale, model.adapter.base()
    name, _, revision = base.partition("@") if base and not Path(base).is_absolute() else (base, "", "")
    if name is None:
        log.warning(
            "transformers would find no model that is just this adapter's base, so none is named. Export that too."
        )
    peft, tensors = bridge.adapter_to_peft(weights, scale, dataclasses.asdict(model.config), name)
    peft["revision"] = revision or None
    scratch = folder / "tensors"
    scratch.mkdir(parents=True)
    bridge.write_safetensors(tensors, scratch, shard_bytes=2**62)
    (scratch / "model.safetensors").rename(folder / "adapter_model.safetensors")
    shutil.rmtree(scratch)
    (folder / PEFT_CONFIG).write_bytes(json_bytes(peft))
    write_generation_config(model, folder)
    if model.tokenizer is not None:
        model.tokenizer.save(folder)


def _read_prompt(file: Path) -> np.ndarray:
    with translate_errors(file):
        content = bridge.read_torch(file)
    vectors = next(iter(content.values())) if isinstance(content, dict) and len(content) == 1 else content
    if (
        not isinstance(vectors, np.ndarray)
        or vectors.ndim != 2
        or not vectors.size
        or "float" not in vectors.dtype.name
    ):
        raise UserError(f"{file} is no soft prompt, which is one matrix of floats, alone or under `weight`.")
    return vectors.astype(np.float32)
