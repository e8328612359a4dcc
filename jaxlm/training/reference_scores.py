"""Computes the reference model's log-probability of each answer only once, however many epochs read it."""

import functools
from collections.abc import Hashable

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import ReferenceFunction
from jaxlm.training.forward import sum_over_rows
from jaxlm.training.run import Run


class ReferenceScores:
    """Holds one number for each answer, and hands it to the loss in `batch.extras`, at the answer's first token.

    A score's rounding depends on the pairs that it is packed with. So a pair is always scored together with the same
    others: its batch of the first epoch. A resumed run then gets the same bits, and a checkpoint need not hold scores.
    The price is that a resume in a later epoch scores most pairs within its first steps. All hosts score every pair.
    """

    def __init__(self, function: ReferenceFunction) -> None:
        self._function = function
        self._scores: dict[Hashable, Float[np.ndarray, "pairs 2"]] = {}

    def for_training(self, run: Run, batch: Batch) -> Batch:
        """`batch` has the `rows_to_read` of the run's next step."""
        stage = run.stage
        corpus = stage.corpus
        batch_size = stage.config.train.batch_size
        first = stage.position(run.progress)
        scores = np.zeros((batch_size, 2), np.float32)
        for position in range(first, min(first + batch_size, stage.end_row)):
            source, index = corpus.locate_example(position)
            number, place = divmod(index, batch_size)
            key = (stage.index, source, number)  # another stage may have another batch size, or another RoPE
            if key not in self._scores:
                first_batch = corpus.pack(source.first_epoch(number * batch_size, batch_size), batch_size)
                self._scores[key] = run.interrupts.wait_for(functools.partial(self._score, run, first_batch))
            scores[position - first] = self._scores[key][place]
        return _attach(batch, scores[stage.rows_to_read])

    def for_validation(self, run: Run, batch: Batch, key: Hashable) -> Batch:
        """`key` names a batch that is the same in every validation."""
        if key not in self._scores:
            self._scores[key] = self._score(run, batch, for_validation=True)
        return _attach(batch, self._scores[key])

    def _score(self, run: Run, batch: Batch, for_validation: bool = False) -> Float[np.ndarray, "pairs 2"]:
        stage = run.stage
        row_count = 2 * max(stage.config.train.batch_size, stage.validation_batch_size)  # so both share a program
        row_of_token, _ = np.indices(batch.tokens.shape, np.int32)
        totals = []
        for micro_batch in stage.micro_batches(batch._replace(extras=row_of_token), for_validation):
            totals.append(sum_over_rows(run, micro_batch, _sum_by_row, self._function, row_count))
        return np.sum(jax.device_get(totals), axis=0)[: len(batch.tokens)].reshape(-1, 2)


def _attach(batch: Batch, scores: Float[np.ndarray, "pairs 2"]) -> Batch:
    extras = np.zeros_like(batch.weights)
    extras[np.arange(len(extras)), batch.weights.argmax(1)] = scores.ravel()
    return batch._replace(extras=extras)


def _sum_by_row(
    function: ReferenceFunction, row_count: int, model: LanguageModel, batch: Batch
) -> Float[Array, " rows"]:
    """`batch.extras` has the row that each token had before it was packed."""
    log_probs = function(model, batch, **model.frozen_models)
    return jax.ops.segment_sum(log_probs.ravel(), batch.extras.ravel(), row_count)
