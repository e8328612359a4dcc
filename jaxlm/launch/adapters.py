"""An adapter's first weights, and the models that may share one."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config import Config
from jaxlm.convert.references import open_adapter, open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.tokenizer.base import Tokenizer


def require_alike(refs: Sequence[str], models: Sequence[StoredModel]) -> None:
    """Models that share a prompt, or lend it embeddings. The first is the measure."""
    first = models[0]
    for ref, model in zip(refs[1:], models[1:], strict=True):
        if (model.config.hidden_size, model.config.causal) != (first.config.hidden_size, first.config.causal):
            kinds = [f"a {one.config.model_type} of width {one.config.hidden_size}" for one in (first, model)]
            raise UserError(f"{refs[0]} is {kinds[0]}, and {ref} is {kinds[1]}. One prompt cannot serve both.")
        if model.tokenizer and first.tokenizer and model.tokenizer.fingerprint != first.tokenizer.fingerprint:
            raise UserError(f"{ref} has another tokenizer than {refs[0]}. One prompt cannot serve both.")


def first_adapter(
    config: Config, shapes: Mapping[str, Any], bases: Sequence[StoredModel], tokenizer: Tokenizer
) -> dict[str, np.ndarray]:
    """LoRA starts as no change, with A drawn as PEFT draws it."""
    if config.adapter.kind == "prompt":
        return dict.fromkeys((PROMPT, PROMPT_START), _first_prompt(config, bases, tokenizer))

    def draw(name: str, shape: tuple[int, int]) -> np.ndarray:
        bound = shape[1] ** -0.5 if name.endswith("lora_A") else 0
        return np.random.default_rng([config.train.seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape)

    return {name: draw(name, like.shape) for name, like in shapes.items()}


def _first_prompt(config: Config, bases: Sequence[StoredModel], tokenizer: Tokenizer) -> np.ndarray:
    adapter, shape = config.adapter, (config.adapter.length, config.model.hidden_size)
    if adapter.init_prompt:
        saved = open_adapter(adapter.init_prompt, config.model).weights.get(PROMPT)
        if saved is None or saved.shape != shape:
            found = "no soft prompt" if saved is None else f"{len(saved)} vectors of width {saved.shape[1]}"
            raise UserError(f"{adapter.init_prompt} holds {found}, and this run needs {shape}. See --adapter.length.")
        return saved
    lenders = [open_model(ref) for ref in adapter.init_models] or list(bases)
    if adapter.init_models:
        require_alike([config.init_from[0], *adapter.init_models], [bases[0], *lenders])
    if not adapter.init_text:
        spread = bases[0].read()["embed_tokens.weight"].astype(np.float32).std()
        return np.random.default_rng(config.train.seed).normal(0, spread, shape)
    (ids,) = tokenizer.encode_plain([adapter.init_text])
    if not ids:
        raise UserError(f"adapter.init_text {adapter.init_text!r} has no tokens. Give it some words.")
    lenders = lenders[:1] if adapter.init_embeddings == "first" else lenders
    each = [one.read()["embed_tokens.weight"][np.resize(ids, adapter.length)].astype(np.float32) for one in lenders]
    if adapter.init_embeddings == "chunks":
        return np.concatenate([np.array_split(vectors, len(each))[index] for index, vectors in enumerate(each)])
    return np.mean(each, axis=0)
