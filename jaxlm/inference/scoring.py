"""The metrics of a model on rows of tokens. Validation and `evaluate` share them."""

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


@dataclass(frozen=True)
class Scoring:
    """An objective adds its mean under that name to the cross-entropy's metrics. On pairs it takes their place."""

    objective: LossFunction | None = None
    paired: bool = False

    def __hash__(self) -> int:  # it is a static argument, and an objective need not have a hash
        return id(self.objective)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scoring) and other.objective is self.objective and other.paired == self.paired

    def sum_losses(self, model: LanguageModel, rows: Batch) -> tuple[LossSums, LossSums | None]:
        if self.paired:
            return call_loss(self.objective or compare_answers, model, rows), None
        with model.share_forward(rows):
            own = call_loss(self.objective, model, rows) if self.objective else None
            return language_model_loss(model, rows), own

    def take_means(self, sums: PyTree, text_bytes: int) -> dict[str, float]:
        (loss, count, metrics), own = sums
        means = {"loss": loss / count}
        if "accuracy" not in metrics and not self.paired:
            means["perplexity"] = math.exp(min(means["loss"], 700))
            means["bits_per_byte"] = loss / math.log(2) / max(text_bytes, 1)
        means |= {name: total / count for name, total in metrics.items()}
        if own is not None:
            means |= {name: total / (own.count or 1) for name, total in ({"objective": own.loss} | own.metrics).items()}
        return means


def score(
    model: LanguageModel, batches: Iterable[Batch], mesh: Mesh, text_bytes: int, scoring: Scoring
) -> dict[str, float]:
    """For batches whose rows divide among the mesh's devices, and whose targets spell `text_bytes`."""
    total = None
    for batch in batches:
        rows = jax.tree.map(lambda x: from_host(x, by_rows(mesh)), batch)
        sums = jax.tree.map(float, _sum_on_mesh(model, rows, mesh, scoring))
        total = sums if total is None else jax.tree.map(operator.add, total, sums)
    return scoring.take_means(total, text_bytes)


def list_metrics(model: LanguageModel, batch: Batch, scoring: Scoring) -> list[str]:
    """The names that `score` gives, from shapes alone."""
    shapes = jax.eval_shape(scoring.sum_losses, model, batch._replace(seeds=None))
    return list(scoring.take_means(jax.tree.map(lambda _: 1.0, shapes), 1))


def rows_at_a_time(model: LanguageModel, length: int) -> int:
    """Enough to fill a device, and few enough for any."""
    return max((2048 if model.execution.on_cpu else 16384) // length, 1)


def format_metrics(metrics: dict[str, float]) -> str:
    shown = {name: f"{x:,}" if isinstance(x, int) else f"{x:.{1 if x > 100 else 4}f}" for name, x in metrics.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items())


@functools.partial(jax.jit, static_argnames=("mesh", "scoring"))
def _sum_on_mesh(model: LanguageModel, batch: Batch, mesh: Mesh, scoring: Scoring) -> tuple[LossSums, LossSums | None]:
    def score_rows(weights: Weights, rows: Batch) -> tuple[Weights, PyTree]:
        return {}, scoring.sum_losses(with_weights(model, weights), rows)

    return sum_over_devices(score_rows, weights_of(model), batch, mesh, plan_gathering(model, model.execution))[1]
