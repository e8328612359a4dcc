"""The metrics of a model on rows of tokens. Validation and `evaluate` share them."""

import functools
import math
import operator
from collections.abc import Iterable

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxlm.data.batch import Batch
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import Weights, plan_gathering, weights_of, with_weights
from jaxlm.objectives.base import LossSums, Objective, call_objective
from jaxlm.objectives.language_model import language_model_loss
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host


def score(
    model: LanguageModel, batches: Iterable[Batch], mesh: Mesh, text_bytes: int, objective: Objective | None = None
) -> dict[str, float]:
    """For batches whose rows divide among the mesh's devices, and whose targets spell `text_bytes`.

    A user's `objective` adds its mean under that name, and its metrics.
    """
    total = None
    for batch in batches:
        rows = jax.tree.map(lambda x: from_host(x, by_rows(mesh)), batch)
        sums = jax.tree.map(float, _sum_on_mesh(model, rows, mesh, _Static(objective)))
        total = sums if total is None else jax.tree.map(operator.add, total, sums)
    return _take_means(total, text_bytes)


def list_metrics(model: LanguageModel, batch: Batch, objective: Objective | None) -> list[str]:
    """The names that `score` gives, from shapes alone."""
    shapes = jax.eval_shape(functools.partial(_sum_losses, objective), model, batch._replace(seeds=None))
    return list(_take_means(jax.tree.map(lambda _: 1.0, shapes), 1))


def rows_at_a_time(model: LanguageModel, length: int) -> int:
    """Enough to fill a device, and few enough for any."""
    return max((2048 if model.execution.on_cpu else 16384) // length, 1)


def format_metrics(metrics: dict[str, float]) -> str:
    shown = {name: f"{x:,}" if isinstance(x, int) else f"{x:.{1 if x > 100 else 4}f}" for name, x in metrics.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items())


class _Static:
    """Lets an objective be a static argument, also one that cannot be hashed."""

    def __init__(self, objective: Objective | None) -> None:
        self.objective = objective

    def __hash__(self) -> int:
        return id(self.objective)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and other.objective is self.objective


def _take_means(sums: PyTree, text_bytes: int) -> dict[str, float]:
    (loss, count, metrics), own = sums
    means = {"loss": loss / count}
    if "accuracy" not in metrics:
        means["perplexity"] = math.exp(min(means["loss"], 700))
        means["bits_per_byte"] = loss / math.log(2) / max(text_bytes, 1)
    means |= {name: total / count for name, total in metrics.items()}
    if own is not None:
        means |= {name: total / (own.count or 1) for name, total in ({"objective": own.loss} | own.metrics).items()}
    return means


def _sum_losses(objective: Objective | None, model: LanguageModel, rows: Batch) -> tuple[LossSums, LossSums | None]:
    with model.share_forward(rows):
        return language_model_loss(model, rows), call_objective(objective, model, rows) if objective else None


@functools.partial(jax.jit, static_argnames=("mesh", "static"))
def _sum_on_mesh(model: LanguageModel, batch: Batch, mesh: Mesh, static: _Static) -> tuple[LossSums, LossSums | None]:
    def score_rows(weights: Weights, rows: Batch) -> tuple[Weights, PyTree]:
        return {}, _sum_losses(static.objective, with_weights(model, weights), rows)

    return sum_over_devices(score_rows, weights_of(model), batch, mesh, plan_gathering(model, model.execution))[1]
