"""What a loss function is: a function from a model and a batch to sums."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.models.base import LanguageModel

_RESERVED_METRICS = ("loss", "smoothed_loss", "lr", "grad_norm", "tokens", "samples", "skipped_steps")


class LossSums(NamedTuple):
    """What an objective returns. These are sums, never means: they add up over micro-batches and devices, and the step
    divides `loss` and each of `metrics` by `count` once.
    """

    loss: Float[Array, ""]
    count: Float[Array, ""]  # type: ignore[assignment]
    metrics: Mapping[str, Float[Array, ""]] | None = None
    """Further sums, which are logged as `train/NAME`."""


LossFunction = Callable[..., LossSums]
"""Called as `loss(model, batch, **frozen_models)`, with one device's micro-batch."""


def call_loss(loss: LossFunction, model: LanguageModel, batch: Batch) -> LossSums:
    """Calls a loss function, checks its result, and converts the sums to fp32."""
    sums = loss(model, batch, **model.frozen_models)
    if not isinstance(sums, LossSums):
        raise UserError(f"An objective must return jaxlm.LossSums(loss, count), not a {type(sums).__name__}.")
    metrics = {}
    for name, value in (sums.metrics or {}).items():
        if name in _RESERVED_METRICS:
            raise UserError(f"The objective has a metric named {name}, which jaxlm logs itself. Rename it.")
        metrics[name] = _as_scalar(name, value)
    return LossSums(_as_scalar("loss", sums.loss), _as_scalar("count", sums.count), metrics)


def _as_scalar(name: str, value: ArrayLike) -> Float[Array, ""]:
    if jnp.ndim(value):
        raise UserError(f"The objective's {name} has the shape {list(jnp.shape(value))}. Sum it to one number.")
    return jnp.asarray(value, jnp.float32)
