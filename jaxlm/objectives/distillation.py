"""Trains a student to give a frozen teacher's distribution over each next token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxlm.config import ObjectiveConfig
from jaxlm.data.batch import Batch
from jaxlm.kernels import divergence
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import LossSums


@dataclass(frozen=True)
class Distillation:
    config: ObjectiveConfig

    def __call__(self, model: LanguageModel, batch: Batch, teacher: LanguageModel) -> LossSums:
        """`batch.extras`, if any, is true for the rows that the student wrote. Those have no cross-entropy."""
        config = self.config
        is_data = 1 if batch.extras is None else 1 - batch.extras[:, None]
        by_data = jnp.ravel(batch.weights * is_data * config.cross_entropy)
        labels = divergence.Labels(jnp.ravel(batch.targets), jnp.ravel(batch.weights) - by_data, by_data)
        settings = divergence.Settings(config.mix, config.temperature, config.cross_entropy > 0)
        theirs = jax.lax.stop_gradient(_run(teacher, batch._replace(seeds=None)))
        ours = _run(model, batch)
        with jax.named_scope("loss"):
            chunk = -(-model.execution.loss_chunk // 2)  # each token has two models' logits
            loss = divergence.chunked(ours, theirs, labels, settings, chunk)
        return LossSums(loss, batch.weights.sum())


def _run(model: LanguageModel, batch: Batch) -> divergence.Side:
    states = model.forward(batch).states
    return divergence.Side(states.reshape(-1, states.shape[-1]), model.head_arrays)
