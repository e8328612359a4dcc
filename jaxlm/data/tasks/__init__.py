"""The corpus for each `data.task`, and the form of its batches."""

import hashlib

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.batch import Batch, pack
from jaxlm.data.catalog import Catalog
from jaxlm.data.holdout import Holdout
from jaxlm.data.sources import Sources
from jaxlm.data.tasks.corpus import Corpus
from jaxlm.data.tasks.example_corpus import ExampleCorpus
from jaxlm.data.tasks.mixed import ValidationSet
from jaxlm.errors import UserError
from jaxlm.tokenizer.base import Tokenizer

AnyCorpus = Corpus | ExampleCorpus


def open_corpus(
    config: DataConfig,
    sources: Sources,
    tokenizer: Tokenizer,
    seed: int,
    *,
    causal: bool,
    packed: bool,
    catalog: Catalog | None = None,
    holdout: Holdout | None = None,
) -> AnyCorpus:
    """`packed`: whether conversations may share a row."""
    if not causal and config.task != "classification":
        raise UserError(
            f"BERT does not predict the next token, so the task {config.task} is not for it. Use classification."
        )
    if config.task == "text":
        return Corpus(config, sources, tokenizer, seed, catalog, holdout)
    if config.task == "classification" and len(config.labels) < 2:
        raise UserError("Classification needs a word for each of two labels or more, as in --data.labels 0=bad 1=good.")
    return ExampleCorpus(config, sources, tokenizer, seed, causal, packed, catalog, holdout)


def fingerprint_set(corpus: AnyCorpus, scored: ValidationSet) -> str:
    """Of all that the model is shown and asked. Scores can be compared only where this is equal."""
    digest = hashlib.sha256()
    for row in scored.rows:
        for array in corpus.pack([row], 1):
            digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()[:12]


def empty_batch(config: DataConfig, causal: bool, packed: bool) -> Batch:
    """One row with the arrays that a corpus of these settings gives, for its shapes."""
    masked = config.mask_documents if config.task == "text" else config.packs_examples and packed
    batch = pack([np.empty(0, np.int32)], config.seq_len, 0, masked)
    if config.task != "classification":
        return batch
    return batch._replace(
        choices=np.zeros((1, len(config.labels)), np.int32), segment_ids=None if causal else batch.tokens
    )
