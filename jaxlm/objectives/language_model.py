"""What a step minimises."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxlm.config import RouterConfig
from jaxlm.data.batch import Batch
from jaxlm.inference.scoring import totals
from jaxlm.models.base import LanguageModel
from jaxlm.objectives import routers


class Sums(NamedTuple):
    """Sums over tokens, never means: they add up over micro-batches and devices, and the step divides once."""

    loss: Float[Array, ""]
    divisor: Float[Array, ""]
    tokens: Float[Array, ""]
    """How many were worked on, padding aside."""
    statistics: dict[str, Float[Array, ""]]
    loads: dict[int, Int[Array, " experts"]]
    """By layer."""


def objective(model: LanguageModel, batch: Batch, router: RouterConfig) -> Sums:
    statistics, routing = totals(model, batch)
    loss = statistics["loss"]
    real = jax.lax.cummax(batch.weights, axis=1, reverse=True) > 0  # padding is what follows a row's last target
    if routing and router.balance_loss:
        by_row = sum(routers.balance_loss(layer, real) for layer in routing.values()) / len(routing)
        statistics["balance_loss"] = (batch.weights.sum(1) * by_row).sum()
        loss += router.balance_loss * statistics["balance_loss"]
    if routing and router.z_loss:
        by_token = sum(routers.z_loss(layer) for layer in routing.values()) / len(routing)
        statistics["z_loss"] = (batch.weights * by_token).sum()
        loss += router.z_loss * statistics["z_loss"]
    loads = {index: routers.row_loads(layer, real).sum(0) for index, layer in routing.items()}
    return Sums(loss, batch.weights.sum(), real.sum(dtype=float), statistics, loads)
