"""An adapter's first weights, the tokens that it trains, and the models that may share one."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config import Config
from jaxlm.console import abridge
from jaxlm.convert.references import open_adapter, open_model
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat

log = logging.getLogger(__name__)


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

    base, ids = bases[0].read(), find_tokens(config.adapter.tokens or (), tokenizer)

    def make(name: str, shape: tuple[int, int]) -> np.ndarray:
        module, _, part = name.rpartition(".")
        if part in ("lora_A", "lora_B"):
            bound = shape[1] ** -0.5 if part == "lora_A" else 0
            return np.random.default_rng([config.train.seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape)
        if part == "rows":
            return base[f"{module}.weight"][ids]
        return np.array(ids) if part == "ids" else base[name]

    return {name: make(name, like.shape) for name, like in shapes.items()}


def choose_tokens(config: Config, base: StoredModel, tokenizer: Tokenizer, is_new: bool) -> tuple[str, ...] | None:
    """`adapter.tokens` for LoRA. Left open, a new run trains the rows that the base has never learnt."""
    adapter, unlearnt = config.adapter, _find_unlearnt(config, base, tokenizer)
    covering = {"embed_tokens", "lm_head"} & set(adapter.modules_to_save)
    if len(covering) >= (1 if config.model.tie_word_embeddings else 2):
        return adapter.tokens
    if adapter.tokens is None and is_new:
        spellings = [tokenizer.spell(token) for token in unlearnt]
        if spellings:
            log.info("The base has not learnt %s, so their rows are trained too.", abridge(spellings, 8))
        return tuple(spellings)
    trained = find_tokens(adapter.tokens or (), tokenizer)
    if left := [tokenizer.spell(token) for token in sorted(set(base.new_tokens) - set(trained))]:
        raise UserError(
            f"The base has no trained rows for {abridge(left)}, and adapter.tokens leaves them out. Add them, or "
            "leave out --adapter.tokens."
        )
    if left := [tokenizer.spell(token) for token in sorted(set(unlearnt) - set(trained))]:
        log.warning(
            "The base has not learnt %s, and this adapter cannot: the model may never end its turn. Start a run with "
            "those in --adapter.tokens, or without that flag.",
            abridge(left),
        )
    return adapter.tokens


def uses_template(config: Config, tokenizer: Tokenizer) -> bool:
    tasks = {stage.data.task for stage in config.in_each_stage()}
    return "chat" in tasks or ("preference" in tasks and bool(tokenizer.chat_template))


def find_tokens(spellings: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    ids: dict[int, str] = {}
    for spelling in spellings:
        token = tokenizer.find_token(spelling)
        if token is None or token in ids:
            problem = "is not a single token" if token is None else f"is the same token as {ids[token]!r}"
            raise UserError(
                f"adapter.tokens has {spelling!r}, which {problem}. Spell each as the tokenizer does, once."
            )
        ids[token] = spelling
    return list(ids)


def _find_unlearnt(config: Config, base: StoredModel, tokenizer: Tokenizer) -> list[int]:
    """The tokens that the base's tokenizer lacks, and those of a chat template that the base was not tuned with.

    A base model's vocabulary often has a template's tokens, and even the template, but it stops at none of them.
    """
    own, unlearnt = base.tokenizer or tokenizer, set(base.new_tokens)
    if uses_template(config, tokenizer):
        chat, ends = Chat(tokenizer), set(base.config.eos_token_id)
        if base.tokenizer and own.eos_id is not None:  # its id may be another in `tokenizer`
            ends.add(tokenizer.vocabulary.get(own.spell(own.eos_id), -1))
        if not (chat.turn_ends[0] in ends and own.chat_templates == tokenizer.chat_templates):
            unlearnt |= set(chat.added_tokens) - ends - set(tokenizer.opening)
    return sorted(unlearnt)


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
        spread = bases[0].read()["embed_tokens.weight"].astype(np.float32).std() * config.model.embedding_scale
        return np.random.default_rng(config.train.seed).normal(0, spread, shape)
    (ids,) = tokenizer.encode_plain([adapter.init_text])
    if not ids:
        raise UserError(f"adapter.init_text {adapter.init_text!r} has no tokens. Give it some words.")
    lenders = lenders[:1] if adapter.init_embeddings == "first" else lenders
    each = [one.read()["embed_tokens.weight"][np.resize(ids, adapter.length)].astype(np.float32) for one in lenders]
    each = [vectors * one.config.embedding_scale for vectors, one in zip(each, lenders, strict=True)]
    if adapter.init_embeddings == "chunks":
        return np.concatenate([np.array_split(vectors, len(each))[index] for index, vectors in enumerate(each)])
    return np.mean(each, axis=0)
