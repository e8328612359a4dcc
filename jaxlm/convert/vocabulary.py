"""Fits a model's vocabulary to a text, which is what `jaxlm vocab` does."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from flax import nnx

from jaxlm.convert.stored import StoredModel
from jaxlm.convert.token_rows import follow_tokens, keep_rows, list_named_ids
from jaxlm.errors import UserError
from jaxlm.models.building import build_model
from jaxlm.models.weights import weights_of
from jaxlm.tokenizer import resizing
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat

log = logging.getLogger(__name__)


class Size(NamedTuple):
    tokens: int
    tokens_per_byte: float
    parameters: int


def add_tokens(model: StoredModel, tokenizer: Tokenizer, texts: Sequence[str], count: int) -> StoredModel:
    """Each new row starts as the mean of the rows of the old tokens that spelled its text."""
    # A new token in the chat template's own words would put an untrained row into every prompt.
    protected = Chat(tokenizer).sample_ids if tokenizer.chat_template else []
    extended = resizing.extend(tokenizer, texts, count, protected)
    added = extended.vocab_size - tokenizer.vocab_size
    if not added:
        raise UserError("The text has no pair of tokens that recurs, so there is nothing to add. Give more text.")
    if added < count:
        log.warning("Only %d of the %d tokens are added, because no further pair recurs in the text.", added, count)
    model = follow_tokens(model, extended, "The model")
    return _finish(model, extended, f"Its vocabulary was extended by {added:,} tokens, which have yet to be trained.")


def keep_tokens(model: StoredModel, tokenizer: Tokenizer, texts: Sequence[str], size: int) -> StoredModel:
    needed = {token for token in list_named_ids(model) if tokenizer.spell(token)}
    if tokenizer.chat_template:
        chat = Chat(tokenizer)
        needed.update(chat.added_tokens, chat.sample_ids)
    trimmed = resizing.trim(tokenizer, texts, size, needed)
    old_ids = tokenizer.vocabulary
    model = keep_rows(model, [old_ids[trimmed.spell(token)] for token in range(trimmed.vocab_size)])
    return _finish(model, trimmed, f"Its vocabulary was trimmed to {trimmed.vocab_size:,} tokens.")


def measure(model: StoredModel, texts: Sequence[str]) -> Size:
    assert model.tokenizer is not None
    tokens = resizing.count_tokens(model.tokenizer, texts).total()
    text_bytes = sum(len(text.encode()) for text in texts)
    shapes = weights_of(build_model(model.config), nnx.Param).values()
    return Size(model.tokenizer.vocab_size, tokens / text_bytes, sum(math.prod(like.shape) for like in shapes))


def _finish(model: StoredModel, tokenizer: Tokenizer, sentence: str) -> StoredModel:
    lineage = model.lineage._replace(sentences=(*model.lineage.sentences, sentence))
    return dataclasses.replace(model, tokenizer=tokenizer, lineage=lineage)
