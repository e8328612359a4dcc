"""fp16's dynamic loss scale: the loss is multiplied by it, so that small gradients do not round to zero.

PyTorch's GradScaler skips a step whose gradients overflow. Here that step is computed again with half the scale, so no
batch is lost. The scale multiplies the sum over a micro-batch's tokens, so it is smaller than one for their mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxlm.losses.routers import StepSums
from jaxlm.models.weights import Weights

SMALLEST_SCALE = 2.0**-12
"""Gradients that are not finite at this scale are taken for divergence."""
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 500  # steps. Doubling too far costs one repeated step


class LossScale(NamedTuple):
    value: ArrayLike = np.float32(2**8)
    steady_steps: ArrayLike = np.int32(0)
    """Since the value last changed."""


class Backward(NamedTuple):
    """The result of both passes over a batch. The gradients and their norm include the scale."""

    gradients: Weights
    norm: Float[Array, ""]
    sums: StepSums

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.sums.loss) & jnp.isfinite(self.norm)


def halve_until_finite(backward: Callable[[Array], Backward], scale: LossScale) -> tuple[Backward, Array]:
    """`backward(value)` at the largest value, from the scale's own down, that does not overflow; and that value."""

    def overflows(attempt: tuple[Backward, Array]) -> Array:
        result, value = attempt
        can_help = jnp.isfinite(result.sums.loss) & (value > SMALLEST_SCALE)  # no scale mends the forward pass
        return can_help & ~jnp.isfinite(result.norm)

    def try_half(attempt: tuple[Backward, Array]) -> tuple[Backward, Array]:
        value = attempt[1] / 2
        return backward(value), value

    # The loop starts as if twice the scale had overflowed, so that the program holds the passes only once.
    backward, doubled = jax.jit(backward), 2 * jnp.asarray(scale.value)
    nothing = optax.tree.zeros_like(jax.eval_shape(backward, doubled))
    return jax.lax.while_loop(overflows, try_half, (nothing._replace(norm=jnp.float32(jnp.inf)), doubled))


def next_scale(scale: LossScale, used: Array, finite: Array) -> LossScale:
    """After a step that was computed with the value `used`. A skipped step changes nothing."""
    steady_steps = jnp.where(used == scale.value, scale.steady_steps + 1, 0)
    grows = steady_steps == _GROWTH_INTERVAL
    value = jnp.where(grows, jnp.minimum(2 * used, _LARGEST_SCALE), used)
    return optax.tree.where(finite, LossScale(value, jnp.where(grows, 0, steady_steps)), scale)
