"""Makes room in a pretrained model for a larger tokenizer."""

import dataclasses
import functools
import logging

import numpy as np

import bridge
from jaxlm.checkpoints.stored import StoredModel, Tensors
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_BY_TOKEN = ("embed_tokens.weight", "lm_head.weight", "lm_head.bias")


def grown(model: StoredModel, tokenizer: Tokenizer, frozen: bool) -> StoredModel:
    """With a row for each token. New rows are the mean of the old, which barely moves the model's predictions."""
    if (more := tokenizer.vocab_size - model.config.vocab_size) <= 0:
        return model
    caveat = " An adapter cannot train the new ones." if frozen else ""
    rows = model.config.vocab_size
    log.warning("The tokenizer has %d tokens, so the embedding grows from %d rows.%s", rows + more, rows, caveat)

    def padded(tensors: Tensors, name: str) -> np.ndarray:
        array = tensors[name]
        if name not in _BY_TOKEN:
            return array
        mean = array.mean(0, dtype=np.float32, keepdims=True).astype(array.dtype)
        return np.concatenate([array, mean.repeat(more, 0)])

    def read() -> Tensors:
        tensors = model.read()
        return bridge.LazyTensors({name: functools.partial(padded, tensors, name) for name in tensors})

    config = dataclasses.replace(model.config, vocab_size=tokenizer.vocab_size)
    return dataclasses.replace(model, config=config, read=read, pinned=None)
