"""Decides which of a layer's activations are saved for the backward pass, and which are recomputed there."""

import contextvars
import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxlm.kernels.matmul import from_bits, to_bits
from jaxlm.models.execution import Execution
from jaxlm.models.scan import LayerIndex
from jaxlm.models.weights import role_of
from jaxlm.parallel.fsdp import gather_shards

# Even without remat, the backward pass recomputes the results of these cheap operations instead of saving them. That
# halves the memory of the activations.
_RECOMPUTED = {
    "add", "sub", "mul", "div", "neg", "square", "integer_pow", "logistic", "tanh", "one_minus_square",
    "convert_element_type", "bitcast_convert_type", "reshape", "transpose", "broadcast_in_dim", "split", "slice",
    "concatenate", "pad", "all_gather", "read_bits",
}  # fmt: skip

_saves_bits = contextvars.ContextVar("saves_bits", default=False)
"""Whether bf16 arrays are saved as uint16. `Execution.avoids_bf16_stacks` says why."""

# `read_bits(x, bits)` takes its value from `bits` and its derivative from `x`. So a scan saves both, and XLA then
# removes the stack of `x`, which nothing reads. A `custom_jvp` would not do: JAX drops its rule after the first
# derivative, and a second derivative through the integers would silently be zero.
_read_bits = Primitive("read_bits")
_read_bits.def_impl(lambda x, bits: x)
_read_bits.def_abstract_eval(lambda x, bits: x)
mlir.register_lowering(_read_bits, mlir.lower_fun(lambda x, bits: from_bits(bits), multiple_results=False))
ad.primitive_jvps[_read_bits] = lambda primals, tangents: (_read_bits.bind(*primals), tangents[0])
batching.primitive_batchers[_read_bits] = lambda arrays, axes: (arrays[0], axes[0])


def save_for_backward(x: Array) -> Array:
    """Marks `x` so that, if the backward pass needs it, it is saved instead of being recomputed from its inputs."""
    x = checkpoint_name(x, "kept")
    if _saves_bits.get():
        return _read_bits.bind(x, checkpoint_name(to_bits(x), "kept"))
    return x


def run_layer(execution: Execution, index: LayerIndex, layer: nnx.Module, *inputs: PyTree) -> PyTree:
    """Returns `layer(*inputs)`, after gathering the layer's weights if they are still FSDP shards.

    With remat, only the inputs are saved for the backward pass. `index` only tells whether the layer is in a scan.
    """
    is_scanned = not isinstance(index, int)
    return _layer_runner(execution, is_scanned)(layer, *inputs)


@functools.cache
def _layer_runner(execution: Execution, is_scanned: bool) -> Callable[..., PyTree]:
    saves_bits = is_scanned and execution.avoids_bf16_stacks

    def call(layer: nnx.Module, x: Array, *inputs: PyTree) -> PyTree:
        if execution.remat or execution.gather_by_layer:
            # This makes the layers run one after another. Otherwise XLA would gather all weights early, and would
            # postpone the weights' gradients while it keeps their inputs in memory.
            layer, x = jax.lax.optimization_barrier((layer, x))
        layer = gather_shards(layer)
        if execution.avoids_bf16_stacks:  # `plan_gathering` left them in fp32, so that their gradients are too
            layer = _cast_matrices(layer, execution.dtype)
        token = _saves_bits.set(saves_bits)
        try:
            return layer(save_for_backward(x) if saves_bits else x, *inputs)
        finally:
            _saves_bits.reset(token)

    # `prevent_cse` adds a barrier that keeps XLA from replacing a recomputed value with the forward pass's. A scan
    # already prevents that, and the barrier would make it copy each saved array out of its stack.
    checkpointed = jax.checkpoint(call, policy=None if execution.remat else _should_save, prevent_cse=not is_scanned)
    return jax.jit(checkpointed)  # so that layers of the same shape are traced and differentiated only once


def _cast_matrices(layer: nnx.Module, dtype: str) -> nnx.Module:
    layer = nnx.clone(layer)
    for _, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.Variable) and role_of(node) == "matrix":
            node.set_value(node.get_value().astype(dtype))
    return layer


def _should_save(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in _RECOMPUTED
