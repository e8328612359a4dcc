"""What a layer keeps for its backward pass. What is cheap is computed again, which halves the activations' memory."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jaxtyping import Array, PyTree

from jaxlm.models.execution import Execution
from jaxlm.parallel.fsdp import gather_shards

_NOT_KEPT = {
    "add", "sub", "mul", "div", "neg", "square", "integer_pow", "logistic", "tanh", "one_minus_square",
    "convert_element_type", "reshape", "transpose", "broadcast_in_dim", "split", "slice",
    "concatenate", "pad", "all_gather",
}  # fmt: skip


def keep(x: Array) -> Array:
    """Has the backward pass keep `x`, if it needs it, in place of what `x` was made from."""
    return checkpoint_name(x, "kept")


def run_layer(execution: Execution, layer: nnx.Module, *inputs: PyTree) -> PyTree:
    """`layer(*inputs)`, with its weights gathered if they are shards. Under remat, only the inputs are kept."""
    return _make_runner(execution.remat, in_turn=execution.remat or execution.gather_by_layer)(layer, *inputs)


@functools.cache
def _make_runner(remat: bool, in_turn: bool) -> Callable[..., PyTree]:
    def call(layer: nnx.Module, x: Array, *inputs: PyTree) -> PyTree:
        if in_turn:  # XLA would gather all weights early, and put off their gradients, holding what they are made from
            layer, x = jax.lax.optimization_barrier((layer, x))
        return gather_shards(layer)(x, *inputs)

    # Under jit, layers of one shape are traced and differentiated once. XLA still sees them unrolled.
    return jax.jit(jax.checkpoint(call, policy=None if remat else _is_worth_keeping))


def _is_worth_keeping(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in _NOT_KEPT
