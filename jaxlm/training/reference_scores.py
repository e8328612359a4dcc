"""Computes the reference model's log-probability of each answer only once, however many epochs read it."""

import functools
from collections.abc import Hashable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import Weights, plan_gathering, weights_of, with_weights
from jaxlm.objectives.base import ReferenceFunction
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host
from jaxlm.training.run import Run
from jaxlm.training.step import compiler_options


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
        model = with_weights(stage.plan.model, run.state.weights)
        mesh = stage.plan.mesh
        row_count = 2 * max(stage.config.train.batch_size, stage.validation_batch_size)  # so both share a program
        row_of_token, _ = np.indices(batch.tokens.shape, np.int32)
        sum_by_row = _jit_sum_by_row(mesh.devices.flat[0].platform, stage.config.train.deterministic)
        totals = []
        for micro_batch in stage.micro_batches(batch._replace(extras=row_of_token), for_validation):
            rows = jax.tree.map(lambda x: from_host(x, by_rows(mesh)), micro_batch)
            totals.append(sum_by_row(model, rows, mesh, self._function, row_count))
        return np.sum(jax.device_get(totals), axis=0)[: len(batch.tokens)].reshape(-1, 2)


def _attach(batch: Batch, scores: Float[np.ndarray, "pairs 2"]) -> Batch:
    extras = np.zeros_like(batch.weights)
    extras[np.arange(len(extras)), batch.weights.argmax(1)] = scores.ravel()
    return batch._replace(extras=extras)


@functools.cache
def _jit_sum_by_row(platform: str, deterministic: bool) -> jax.stages.Wrapped:
    """The scores decide the weights, so a deterministic run has to compile them as it does its step."""
    options = compiler_options(platform, deterministic)
    return jax.jit(_sum_by_row, static_argnames=("mesh", "function", "row_count"), compiler_options=options)


def _sum_by_row(
    model: LanguageModel, batch: Batch, mesh: Mesh, function: ReferenceFunction, row_count: int
) -> Float[Array, " rows"]:
    """`batch.extras` has the row that each token had before it was packed."""

    def score_rows(weights: Weights, rows: Batch) -> tuple[Weights, Array]:
        filled = with_weights(model, weights)
        log_probs = function(filled, rows, **filled.frozen_models)
        return {}, jax.ops.segment_sum(log_probs.ravel(), rows.extras.ravel(), row_count)

    _, sums = sum_over_devices(score_rows, weights_of(model), batch, mesh, plan_gathering(model, model.execution))
    return sums
