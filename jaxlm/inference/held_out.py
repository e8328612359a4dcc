"""Finds the data that a run has held out of its training, so that any model can be evaluated on it."""

from typing import Any

import numpy as np

from jaxlm.convert.stored import StoredModel
from jaxlm.data.corpus import open_corpus
from jaxlm.data.holdout import Holdout
from jaxlm.data.identity import fingerprint_rows, pin_training_files
from jaxlm.data.order import SourceOrder
from jaxlm.data.readers.items import is_in_memory
from jaxlm.data.sources import open_sources
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

_GIVE_DATA = "Give --data a source."


def read_holdout(run: StoredModel) -> dict[str, list[Any]]:
    """Returns each held-out set by name: its records or, for running text, one array of ids."""
    folder = run.run_folder
    assert folder is not None
    assert run.step is not None
    progress = folder.progress(run.step)
    config = folder.config(run.step).in_stage(progress.stage)
    tokenizer = folder.tokenizer()
    if progress.before_first_step or tokenizer is None:
        raise UserError(f"There is nothing to evaluate on, since {folder.path} has not been trained. {_GIVE_DATA}")
    if any(map(is_in_memory, config.data.train)):
        raise UserError(f"{folder.path} was trained on data in memory, so its holdout is not stored. {_GIVE_DATA}")

    pins = folder.pins()
    try:
        sources = open_sources(config.data, pins, rules=progress.data_rules)
        fingerprint = fingerprint_rows(pin_training_files(sources.train, pins, progress.stage), config.data)
    except UserError as error:
        message = f"The holdout of {folder.path} is read from its training files. Restore them, or give --data."
        raise type(error)(f"{message}\n{error}") from error
    if fingerprint in progress.mixtures:  # format version 1 does not record them
        sources = sources.with_orders([SourceOrder(*order) for order in progress.mixtures[fingerprint]])

    holdout = Holdout(pins, [source.order.fingerprint for source in sources.train])
    causal = config.model.causal
    packed = config.adapter.kind != "prompt"
    with open_corpus(
        config.data, sources, tokenizer, config.train.seed, causal=causal, packed=packed, holdout=holdout
    ) as corpus:
        sets = {name: corpus.task.list_items(corpus.validation[name]) for name in sorted(corpus.holdout_names)}
    if not sets:
        raise UserError(f"{folder.path} had too little data to hold any out. {_GIVE_DATA}")
    return sets


def for_tokenizer(items: list[Any], old: Tokenizer, new: Tokenizer) -> list[Any]:
    """Turns held-out ids back into text if the model to be evaluated has another tokenizer. Records stay the same."""
    if not isinstance(items[0], np.ndarray) or new.extends(old):
        return items
    (ids,) = items
    documents = np.split(ids, np.flatnonzero(ids == old.end_id) + 1)
    markers = [old.end_id, *old.opening]
    texts = [old.decode(document[~np.isin(document, markers)].tolist()) for document in documents]
    return [text for text in texts if text.strip()]
