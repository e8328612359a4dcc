"""Decides which of a layer's activations are saved for the backward pass, and which are recomputed there."""

import contextvars
import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jaxtyping import Array, PyTree

from jaxlm.kernels.blockwise import to_bits_or_refuse_derivative
from jaxlm.kernels.matmul import from_bits
from jaxlm.models.execution import Execution
from jaxlm.models.scan import LayerIndex
from jaxlm.models.weights import roles_of, weights_of, with_weights
from jaxlm.parallel.fsdp import gather_shards

# Even without remat, the backward pass recomputes the results of these cheap operations instead of saving them. That
# halves the memory of the activations.
_RECOMPUTED = {
    "add", "sub", "mul", "div", "neg", "square", "integer_pow", "logistic", "tanh", "one_minus_square",
    "convert_element_type", "bitcast_convert_type", "reshape", "transpose", "broadcast_in_dim", "split", "slice",
    "concatenate", "pad", "all_gather",
}  # fmt: skip

_saves_bits = contextvars.ContextVar("saves_bits", default=False)


def save_for_backward(x: Array) -> Array:
    """Marks `x` so that, if the backward pass needs it, it is saved instead of being recomputed from its inputs."""
    if _saves_bits.get():
        return _save_as_bits(x)
    return checkpoint_name(x, "kept")


def run_layer(execution: Execution, index: LayerIndex, layer: nnx.Module, *inputs: PyTree) -> PyTree:
    """Returns `layer(*inputs)`, after gathering the layer's weights if they are still FSDP shards.

    With remat, only the inputs are saved for the backward pass.
    """
    is_scanned = not isinstance(index, int)
    return _layer_runner(execution, is_scanned)(layer, *inputs)


@functools.cache
def _layer_runner(execution: Execution, is_scanned: bool) -> Callable[..., PyTree]:
    # Integers rule out a second derivative, which blockwise attention does not have in bf16 anyway.
    saves_bits = is_scanned and execution.avoids_bf16_stacks and execution.attention == "blockwise"

    def call(layer: nnx.Module, x: Array, *inputs: PyTree) -> PyTree:
        if execution.remat or execution.gather_by_layer:
            # This makes the layers run one after another. Otherwise XLA would gather all weights early, and would
            # postpone the weights' gradients while it keeps their inputs in memory.
            layer, x = jax.lax.optimization_barrier((layer, x))
        layer = gather_shards(layer)
        if execution.avoids_bf16_stacks:  # the weights arrive in fp32, so that their gradients are stacked in fp32
            layer = _cast_matrices(layer, execution.dtype)
        if saves_bits:
            x = _save_as_bits(x)
        token = _saves_bits.set(saves_bits)
        try:
            return layer(x, *inputs)
        finally:
            _saves_bits.reset(token)

    # `prevent_cse` keeps XLA from replacing a recomputed value with the forward pass's. In a scan XLA cannot do that,
    # and the guard would make it copy each saved array out of its stack before reading it.
    checkpointed = jax.checkpoint(call, policy=None if execution.remat else _should_save, prevent_cse=not is_scanned)
    return jax.jit(checkpointed)  # so that layers of the same shape are traced and differentiated only once


def _cast_matrices(layer: nnx.Module, dtype: str) -> nnx.Module:
    weights = weights_of(layer)
    matrices = {name: weights[name].astype(dtype) for name, role in roles_of(layer).items() if role == "matrix"}
    return with_weights(layer, weights | matrices)


def _should_save(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in _RECOMPUTED


@jax.custom_jvp
def _save_as_bits(x: Array) -> Array:
    """Like `checkpoint_name`, but a bf16 array is saved as uint16."""
    return x


@_save_as_bits.defjvp
def _save_as_bits_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    bits = checkpoint_name(to_bits_or_refuse_derivative(*primals), "kept")
    return from_bits(bits), *tangents
