"""What an objective is: a function from a model and rows to sums."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.models.base import LanguageModel

_TAKEN_NAMES = ("loss", "smoothed_loss", "lr", "grad_norm", "tokens", "samples", "skipped_steps")


class LossSums(NamedTuple):
    """What an objective returns. These are sums, never means: they add up over micro-batches and devices, and the step
    divides `loss` and each of `metrics` by `count` once.
    """

    loss: Float[Array, ""]
    count: Float[Array, ""]  # type: ignore[assignment]
    metrics: Mapping[str, Float[Array, ""]] | None = None
    """Further sums, which are logged as `train/NAME`."""


Objective = Callable[..., LossSums]
"""`objective(model, batch)`, on one device's micro-batch. An object may have two further attributes.

`frozen_models` maps names to paths or Hub ids. The call gets each as a keyword argument.
`rollout(run, batch)` runs on the host before each step, and returns the batch to train on, with as many rows or
a multiple of that.
"""


def call_objective(objective: Objective, model: LanguageModel, batch: Batch) -> LossSums:
    """Its result, checked and in fp32."""
    sums = objective(model, batch, **model.frozen_models)
    if not isinstance(sums, LossSums):
        raise UserError(f"An objective returns jaxlm.LossSums(loss, count), and not a {type(sums).__name__}.")
    metrics = sums.metrics or {}
    if taken := [name for name in metrics if name in _TAKEN_NAMES]:
        raise UserError(f"The objective has a metric named {taken[0]}, which jaxlm logs itself. Rename it.")
    metrics = {name: _as_scalar(name, value) for name, value in metrics.items()}
    return LossSums(_as_scalar("loss", sums.loss), _as_scalar("count", sums.count), metrics)


def _as_scalar(name: str, value: ArrayLike) -> Float[Array, ""]:
    if jnp.ndim(value):
        raise UserError(f"The objective's {name} has the shape {list(jnp.shape(value))}. Sum it to one number.")
    return jnp.asarray(value, jnp.float32)
