"""Dynamic loss scaling for fp16: the loss is multiplied by a scale, so that small gradients do not round to zero.

PyTorch's GradScaler skips a step whose gradients overflow. jaxlm computes that step again with half the scale, so no
batch is lost. The scale multiplies the loss summed over a micro-batch's tokens, not their mean, so it is smaller than
GradScaler's would be.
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
"""If the gradients are not finite even at this scale, the cause is divergence, and the step is skipped."""
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 500  # steps without an overflow before the scale doubles. Doubling too far costs one repeated step.


class LossScale(NamedTuple):
    value: ArrayLike = np.float32(2**8)
    steady_steps: ArrayLike = np.int32(0)
    """The number of steps since the value last changed."""


class Backward(NamedTuple):
    """The result of the forward and backward pass over a batch. The gradients and their norm are still scaled."""

    gradients: Weights
    norm: Float[Array, ""]
    sums: StepSums

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.sums.loss) & jnp.isfinite(self.norm)


def halve_until_finite(backward: Callable[[Array], Backward], scale: LossScale) -> tuple[Backward, Array]:
    """Calls `backward(scale.value)`, and again with half the value for as long as the gradients overflow.

    Returns the last result, and the value with which it was computed.
    """
    backward = jax.jit(backward)

    def should_retry(attempt: tuple[Backward, Array]) -> Array:
        result, value = attempt
        # If the loss itself is not finite, the forward pass is at fault, and no scale can help.
        halving_can_help = jnp.isfinite(result.sums.loss) & (value > SMALLEST_SCALE)
        return halving_can_help & ~jnp.isfinite(result.norm)

    def retry_with_half(attempt: tuple[Backward, Array]) -> tuple[Backward, Array]:
        _, value = attempt
        half = value / 2
        return backward(half), half

    # The loop starts from a made-up overflow at twice the scale. So the first real attempt is inside the loop too,
    # and the compiled program contains the forward and backward pass only once.
    doubled = 2 * jnp.asarray(scale.value)
    zeros = optax.tree.zeros_like(jax.eval_shape(backward, doubled))
    overflow = zeros._replace(norm=jnp.float32(jnp.inf))
    return jax.lax.while_loop(should_retry, retry_with_half, (overflow, doubled))


def next_scale(scale: LossScale, used: Array, finite: Array) -> LossScale:
    """Returns the scale for the next step, after one that ended with the value `used`. A skipped step keeps `scale`."""
    steady_steps = jnp.where(used == scale.value, scale.steady_steps + 1, 0)
    grows = steady_steps == _GROWTH_INTERVAL
    value = jnp.where(grows, jnp.minimum(2 * used, _LARGEST_SCALE), used)
    steady_steps = jnp.where(grows, 0, steady_steps)
    return optax.tree.where(finite, LossScale(value, steady_steps), scale)
