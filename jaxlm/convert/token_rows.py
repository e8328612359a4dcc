"""Gives a trained model another tokenizer. Its rows in the embedding and the head follow their tokens."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import bridge
from jaxlm.config import ModelConfig
from jaxlm.console import abridge
from jaxlm.convert.stored import BY_TOKEN, WITHOUT_OPTIMIZER, StoredModel, Tensors, grow_vocabulary
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.matching import TokenMatch, match_tokens

# The entries of a generation_config.json that hold ids, besides those that end in `_token_id`.
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids", "sequence_bias")


def with_tokenizer(model: StoredModel, tokenizer: Tokenizer, ref: object) -> StoredModel:
    """For a model that is to be run or exported, so that nothing would train a new token's rows."""
    tokenizer, own = tokenizer.cut_to(model.config.vocab_size), model.tokenizer
    if own is None or (tokenizer.extends(own) and _adds_only_markers(tokenizer, own)):
        return dataclasses.replace(model, tokenizer=tokenizer)
    model = follow_tokens(model, tokenizer, ref)
    if model.new_tokens:
        new = abridge([tokenizer.spell(token) for token in model.new_tokens])
        raise UserError(
            f"The tokenizer has {len(model.new_tokens)} token(s) that {ref} was never trained on: {new}. Use the "
            "model's own, or train it with this one, by `jaxlm train --init-from` and --tokenizer."
        )
    return dataclasses.replace(model, tokenizer=tokenizer)


def without_dropped_tokens(tokenizer: Tokenizer, model: StoredModel) -> Tokenizer:
    """The tokenizer of a Gemma's sibling also has the token that the model has no row for. That is not a new one."""
    cut = tokenizer.cut_to(model.config.vocab_size)
    return cut if model.tokenizer and cut.dropped <= model.tokenizer.dropped else tokenizer


def follow_tokens(model: StoredModel, tokenizer: Tokenizer, ref: object) -> StoredModel:
    """With a row for each of the tokenizer's ids. A new token's is the mean of the pieces that its text had.

    `model.tokenizer` stays the old one. A model that has none is taken to have been trained with this one.
    """
    rows = model.config.vocab_size
    if model.tokenizer is None:
        grown = grow_vocabulary(model, tokenizer.vocab_size)
        return dataclasses.replace(grown, new_tokens=tuple(range(rows, tokenizer.vocab_size)))
    match = match_tokens(model.tokenizer, tokenizer)
    if not (match.moves_rows or match.pieces):
        return model
    if model.is_tokenizer_guessed and not tokenizer.extends(model.tokenizer):
        raise UserError(
            f"Beside {ref} lies a tokenizer with other ids than the one that is named, and the file does not say which "
            "it was trained with. If it was the named one, move the file to a folder of its own. If it was the other, "
            "export the file first, and give the export."
        )
    size = tokenizer.vocab_size if match.moves_rows else max(rows, tokenizer.vocab_size)

    def read() -> Tensors:
        tensors = model.read()
        return bridge.LazyTensors({name: functools.partial(_arrange, tensors, name, match, size) for name in tensors})

    def training() -> None:
        if model.training():
            raise UserError(f"The optimizer's state of {ref} is for the ids of its own tokenizer.{WITHOUT_OPTIMIZER}")

    followed = dataclasses.replace(
        model,
        config=dataclasses.replace(model.config, vocab_size=size),
        read=read,
        training=training,
        pinned=None,
        path=model.path or model.pinned,
        new_tokens=tuple(sorted(match.pieces)),
    )
    if not match.moves_rows:
        return followed
    return dataclasses.replace(
        followed,
        config=_move_token_ids(followed.config, match),
        generation_config=_without_ids(model.generation_config),
        changes=(*model.changes, "tokenizer"),
    )


def _adds_only_markers(tokenizer: Tokenizer, own: Tokenizer) -> bool:
    """Added tokens, such as a chat template's, leave the ids of ordinary text as they were."""
    return all(map(tokenizer.is_added, set(tokenizer.vocabulary.values()) - set(own.vocabulary.values())))


def _arrange(tensors: Tensors, name: str, match: TokenMatch, size: int) -> np.ndarray:
    old = tensors[name]
    if name not in BY_TOKEN:
        return old
    new = np.empty((size, *old.shape[1:]), old.dtype)
    mean = old.mean(0, dtype=np.float32)
    new[:] = mean
    if not match.moves_rows:  # padded rows stay too
        new[: len(old)] = old
    new[list(match.same)] = old[list(match.same.values())]
    for token, pieces in match.pieces.items():
        new[token] = old[pieces].mean(0, dtype=np.float32) if pieces else mean
    return new


def _move_token_ids(config: ModelConfig, match: TokenMatch) -> ModelConfig:
    new_ids: dict[int | None, int] = {old: new for new, old in match.same.items()}
    return dataclasses.replace(
        config,
        bos_token_id=new_ids.get(config.bos_token_id),
        eos_token_id=tuple(new_ids[token] for token in config.eos_token_id if token in new_ids),
        pad_token_id=new_ids.get(config.pad_token_id),
    )


def _without_ids(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """An export takes the start, end and padding ids from the model's config."""
    return {key: x for key, x in generation_config.items() if not (key.endswith("_token_id") or key in _LISTS_OF_IDS)}
