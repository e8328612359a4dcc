"""Gives a trained model another tokenizer, by moving each token's row in the embedding and the head to its new id."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.console import abridge
from jaxlm.convert.stored import VOCABULARY_TENSORS, WEIGHTS_ONLY_HINT, StoredModel, grow_vocabulary
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.matching import TokenMatch, match_tokens

# The entries of a generation_config.json that hold token ids, besides those whose names end in `_token_id`.
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids", "sequence_bias")


def with_tokenizer(model: StoredModel, tokenizer: Tokenizer, ref: object) -> StoredModel:
    """Replaces the tokenizer of a model that will be run or exported. New tokens are refused: nothing trains them."""
    tokenizer = tokenizer.cut_to(model.config.vocab_size)
    if model.tokenizer is None or _adds_only_markers(tokenizer, model.tokenizer):
        return dataclasses.replace(model, tokenizer=tokenizer)
    known = model.tokenizer.vocabulary
    model = follow_tokens(model, tokenizer, ref)
    new = [spelling for spelling in map(tokenizer.spell, model.new_tokens) if spelling not in known]
    if new:
        raise UserError(
            f"The tokenizer has {len(new)} token(s) that {ref} was never trained on: {abridge(new)}. Use the "
            "model's own tokenizer, or first train the model with this one: jaxlm train --init-from ... --tokenizer ..."
        )
    return dataclasses.replace(model, tokenizer=tokenizer)


def without_dropped_tokens(tokenizer: Tokenizer, model: StoredModel) -> Tokenizer:
    """Removes the tokens that the model's own tokenizer also has but that the model has no rows for.

    For example, every Gemma tokenizer has an image token that the text models lack. It must not count as a new token.
    """
    cut = tokenizer.cut_to(model.config.vocab_size)
    if model.tokenizer and cut.dropped <= model.tokenizer.dropped:
        return cut
    return tokenizer


def follow_tokens(model: StoredModel, tokenizer: Tokenizer, ref: object) -> StoredModel:
    """Returns the model with a row for each id of `tokenizer`. The result's own `tokenizer` is still the old one.

    A new token's row is the mean of the rows of the old tokens that spell its text. A model without a tokenizer is
    assumed to have been trained with this one.
    """
    old_size = model.config.vocab_size
    if model.tokenizer is None:
        grown = grow_vocabulary(model, tokenizer.vocab_size)
        return dataclasses.replace(grown, new_tokens=tuple(range(old_size, tokenizer.vocab_size)))
    match = match_tokens(model.tokenizer, tokenizer)
    if not match.moves_rows and not match.pieces:
        return dataclasses.replace(model, new_tokens=tuple(token for token in model.new_tokens if token in match.same))
    if model.is_tokenizer_guessed and not tokenizer.extends(model.tokenizer):
        raise UserError(
            f"The tokenizer beside {ref} has different ids from the one that you named, and the file does not say "
            "which it was trained with. If it was the named one, move the file to a folder of its own. If it was the "
            "one beside it, export the file first, and use the export."
        )

    def refuse_training_state() -> None:
        if model.read_training_state():
            raise UserError(f"The optimizer's state of {ref} fits only its own tokenizer's ids.{WEIGHTS_ONLY_HINT}")

    size = tokenizer.vocab_size if match.moves_rows else max(old_size, tokenizer.vocab_size)
    new_ids = {old: new for new, old in match.same.items()}
    rearranged = dataclasses.replace(
        model.map_weights(functools.partial(_rearrange_rows, match, size)),
        config=dataclasses.replace(model.config, vocab_size=size),
        read_training_state=refuse_training_state,
        pinned=None,
        path=model.path or model.pinned,
        new_tokens=tuple(sorted([*match.pieces, *_move_ids(list(model.new_tokens), new_ids)])),
    )
    return _move_token_ids(rearranged, new_ids) if match.moves_rows else rearranged


def keep_rows(model: StoredModel, old_ids: Sequence[int]) -> StoredModel:
    """Returns the model with only the rows of these tokens, in this order. Its `tokenizer` is still the old one."""
    new_ids = {old: new for new, old in enumerate(old_ids)}
    smaller = dataclasses.replace(
        model.map_weights(lambda name, array: array[list(old_ids)] if name in VOCABULARY_TENSORS else array),
        config=dataclasses.replace(model.config, vocab_size=len(old_ids)),
        pinned=None,
        new_tokens=tuple(_move_ids(list(model.new_tokens), new_ids)),
    )
    return _move_token_ids(smaller, new_ids)


def list_named_ids(model: StoredModel) -> list[int]:
    """Returns the start, end and padding ids and the like, from the model's config and its generation config."""
    values = [model.config.bos_token_id, *model.config.eos_token_id, model.config.pad_token_id]
    for key, value in model.generation_config.items():
        if key.endswith("_token_id"):
            values += value if isinstance(value, list) else [value]
    return [value for value in values if isinstance(value, int) and value >= 0]


def _adds_only_markers(new: Tokenizer, old: Tokenizer) -> bool:
    """Returns whether `new` is `old` plus added tokens, such as a chat template's. Ordinary text keeps its ids."""
    if not new.extends(old):
        return False
    new_ids = set(new.vocabulary.values()) - set(old.vocabulary.values())
    return all(map(new.is_added, new_ids))


def _rearrange_rows(match: TokenMatch, size: int, name: str, old: np.ndarray) -> np.ndarray:
    if name not in VOCABULARY_TENSORS:
        return old
    mean = old.mean(axis=0, dtype=np.float32)
    new = np.empty((size, *old.shape[1:]), old.dtype)
    new[:] = mean
    if not match.moves_rows:  # this also keeps the padding rows, which belong to no token
        new[: len(old)] = old
    new[list(match.same)] = old[list(match.same.values())]
    for token, pieces in match.pieces.items():
        new[token] = old[pieces].mean(axis=0, dtype=np.float32) if pieces else mean
    return new


def _move_token_ids(model: StoredModel, new_ids: Mapping[int, int]) -> StoredModel:
    """Renumbers the ids that the model's settings hold. Those that `new_ids` lacks are dropped."""
    config = model.config
    generation_config = {}
    for key, value in model.generation_config.items():
        if key.endswith("_token_id") or key in _LISTS_OF_IDS:
            value = _move_ids(value, new_ids)
            if value in (None, []):
                continue
        generation_config[key] = value
    return dataclasses.replace(
        model,
        config=dataclasses.replace(
            config,
            bos_token_id=_move_ids(config.bos_token_id, new_ids),
            eos_token_id=tuple(_move_ids(list(config.eos_token_id), new_ids)),
            pad_token_id=_move_ids(config.pad_token_id, new_ids),
        ),
        generation_config=generation_config,
        changes=(*model.changes, "tokenizer"),
    )


def _move_ids(value: Any, new_ids: Mapping[int, int]) -> Any:
    """Renumbers an id, or a list whose entries are ids or sequences of ids. An entry goes if one of its ids does."""

    def move(item: Any) -> Any:
        if isinstance(item, list):
            return [move(inner) for inner in item]
        return new_ids[item] if isinstance(item, int) else item  # a bias is a float

    moved = []
    for entry in value if isinstance(value, list) else [value]:
        with contextlib.suppress(KeyError):
            moved.append(move(entry))
    return moved if isinstance(value, list) else next(iter(moved), None)
