"""What a layer keeps for its backward pass. What is cheap is computed again, which halves the activations' memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxlm.parallel.fsdp import gather_shards

_NOT_KEPT = {
    "add", "sub", "mul", "div", "neg", "square", "integer_pow", "logistic", "convert_element_type",
    "reshape", "transpose", "broadcast_in_dim", "split", "slice", "concatenate", "pad", "all_gather",
}  # fmt: skip


def keep(x: Array) -> Array:
    """Has the backward pass keep `x`, if it needs it, in place of what `x` was made from."""
    return checkpoint_name(x, "kept")


def run_layer(layer: nnx.Module, *inputs: Any, remat: bool, by_layer: bool) -> Any:
    """`layer(*inputs)`. With `remat`, the backward pass keeps the inputs alone. `by_layer`: the weights are shards."""
    return _runner(remat, in_turn=remat or by_layer)(layer, *inputs)


@functools.cache
def _runner(remat: bool, in_turn: bool) -> Callable[..., Any]:
    def call(layer: nnx.Module, x: Array, *inputs: Any) -> Any:
        if in_turn:  # XLA would gather all weights early, and put off their gradients, holding what they are made from
            layer, x = jax.lax.optimization_barrier((layer, x))
        return gather_shards(layer)(x, *inputs)

    # Under jit, layers of one shape are traced and differentiated once. XLA still sees them unrolled.
    return jax.jit(jax.checkpoint(call, policy=None if remat else _is_worth_keeping))


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in _NOT_KEPT
