"""Computes a model's loss and other metrics on batches of tokens, for both validation and `jaxlm evaluate`."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxlm.data.batch import Batch
from jaxlm.losses.language_model import compare_answers, language_model_loss
from jaxlm.losses.sums import LossFunction, LossSums, call_loss
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import Weights, plan_gathering, weights_of, with_weights
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host

_MAX_LOG_PERPLEXITY = 700  # math.exp overflows a little above this


@dataclass(frozen=True)
class Scoring:
    """Says which metrics to compute. By default they are the cross-entropy, the perplexity and the bits per byte."""

    objective: LossFunction | None = None
    """An objective to compute as well. Its mean loss is reported as `objective`, along with its own metrics."""
    paired: bool = False
    """Whether the rows are preference pairs. The objective, or else `compare_answers`, then gives all the metrics."""

    # A `Scoring` is a static argument of a jitted function, and a user's objective need not be hashable.
    def __hash__(self) -> int:
        return id(self.objective)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scoring) and other.objective is self.objective and other.paired == self.paired

    def sum_losses(self, model: LanguageModel, rows: Batch) -> tuple[LossSums, LossSums | None]:
        """Returns the sums of the main loss, and those of the additional objective if there is one."""
        if self.paired:
            return call_loss(self.objective or compare_answers, model, rows), None
        with model.share_forward(rows):
            objective_sums = call_loss(self.objective, model, rows) if self.objective else None
            return language_model_loss(model, rows), objective_sums

    def take_means(self, sums: PyTree, text_bytes: int) -> dict[str, float]:
        """Turns the totals of `sum_losses` over all batches into the metrics."""
        main, objective = sums
        means = {"loss": main.loss / main.count}
        is_classification = "accuracy" in main.metrics
        if not is_classification and not self.paired:
            means["perplexity"] = math.exp(min(means["loss"], _MAX_LOG_PERPLEXITY))
            means["bits_per_byte"] = main.loss / math.log(2) / max(text_bytes, 1)
        for name, total in main.metrics.items():
            means[name] = total / main.count
        if objective is not None:
            count = objective.count or 1
            means["objective"] = objective.loss / count
            for name, total in objective.metrics.items():
                means[name] = total / count
        return means


def score(
    model: LanguageModel, batches: Iterable[Batch], mesh: Mesh, text_bytes: int, scoring: Scoring
) -> dict[str, float]:
    """Returns the metrics over all batches.

    Each batch's rows must divide evenly among the mesh's devices. `text_bytes` is the size in UTF-8 of the text that
    the targets spell.
    """
    placed = (jax.tree.map(lambda x: from_host(x, by_rows(mesh)), batch) for batch in batches)
    return scoring.take_means(add_up(_sum_on_mesh(model, rows, mesh, scoring) for rows in placed), text_bytes)


def add_up(sums_by_batch: Iterable[PyTree]) -> PyTree:
    """Adds up the batches' sums as Python floats, which have more digits than fp32."""
    total = None
    for arrays in sums_by_batch:
        sums = jax.tree.map(float, arrays)
        total = sums if total is None else jax.tree.map(operator.add, total, sums)
    return total


def list_metrics(model: LanguageModel, batch: Batch, scoring: Scoring) -> list[str]:
    """Returns the names of the metrics that `score` would give. It only traces the model, and does not run it."""
    shapes = jax.eval_shape(scoring.sum_losses, model, batch._replace(seeds=None))
    placeholder_sums = jax.tree.map(lambda _: 1.0, shapes)
    return list(scoring.take_means(placeholder_sums, text_bytes=1))


def scoring_batch_size(model: LanguageModel, length: int) -> int:
    """Returns how many rows of `length` tokens to score at once: enough to fill a device, and few enough to fit."""
    tokens = 2048 if model.execution.on_cpu else 16384
    return max(tokens // length, 1)


def format_metrics(metrics: dict[str, float]) -> str:
    """Formats metrics on one line, as in "loss 5.7038, perplexity 300.0, targets 1,024"."""
    return ", ".join(f"{name} {text}" for name, text in format_values(metrics).items())


def format_values(metrics: dict[str, float]) -> dict[str, str]:
    """Formats each metric's value. A standard error joins its metric, as in "0.8500 ± 0.0120"."""
    texts = {name: _format_number(value) for name, value in metrics.items()}
    for name in metrics:
        if f"{name}_stderr" in texts:
            texts[name] += f" ± {texts.pop(f'{name}_stderr')}"
    return texts


def _format_number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if value > 100:
        return f"{value:.1f}"
    return f"{value:.4f}"


@functools.partial(jax.jit, static_argnames=("mesh", "scoring"))
def _sum_on_mesh(model: LanguageModel, batch: Batch, mesh: Mesh, scoring: Scoring) -> tuple[LossSums, LossSums | None]:
    def score_rows(weights: Weights, rows: Batch) -> tuple[Weights, PyTree]:
        no_gradients: Weights = {}
        return no_gradients, scoring.sum_losses(with_weights(model, weights), rows)

    _, sums = sum_over_devices(score_rows, weights_of(model), batch, mesh, plan_gathering(model, model.execution))
    return sums
