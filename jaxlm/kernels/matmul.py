"""The one matmul, so that precision means the same on every device, and its fastest forms for a linear layer.

XLA uses a CPU's bf16 instructions only for a product with an fp32 result that sums over the left operand's last axis.
"""

import functools
import re

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FEW_ROWS = 64
"""Up to here, a product takes as long as reading its matrix does."""


def einsum(spec: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum in the dtype of `left`, with a result in `dtype`. fp32 stays fp32, where a GPU would take TF32."""
    if left.dtype == jnp.float32:
        return jnp.einsum(spec, left, right.astype(left.dtype), precision="highest", preferred_element_type=dtype)
    return _einsum_16_bits(spec, jnp.dtype(dtype or left.dtype), left, right)


def linear(
    x: Float[Array, "*batch inputs"], matrix: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "*batch outputs"]:
    """`x @ matrix.T`. A CPU repacks the right operand of each matmul, so with few rows the matrix goes on the left."""
    rows = x.reshape(-1, x.shape[-1])  # with more axes, XLA copies a transposed operand for the matrix's gradient
    if len(rows) == 1:
        out = einsum("oi,i->o", matrix.astype(x.dtype), rows[0], dtype)
    elif len(rows) <= FEW_ROWS:  # without the barrier, XLA swaps the operands back
        out = jax.lax.optimization_barrier(einsum("oi,ti->ot", matrix.astype(x.dtype), rows, dtype)).T
    else:
        out = einsum("ti,oi->to", rows, matrix, dtype)
    return out.reshape(*x.shape[:-1], -1)


def scale_into_fp16(largest: Float[Array, ""]) -> Float[Array, ""]:
    """A factor that takes values of up to `largest` to the top of fp16's range, so that the small ones survive."""
    return 2**14 / jnp.maximum(largest, 1e-20)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _einsum_16_bits(spec: str, dtype: DTypeLike, left: Array, right: Array) -> Array:
    """Its gradients are 16-bit matmuls too. Autodiff would multiply by the fp32 cotangent of an fp32 result."""
    return _multiply(spec, dtype, left, right.astype(left.dtype))


def _forward(spec: str, dtype: DTypeLike, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return _multiply(spec, dtype, left, right.astype(left.dtype)), (left, right)


def _backward(spec: str, dtype: DTypeLike, operands: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    left, right = operands
    left_axes, right_axes, out_axes = re.split(",|->", spec)
    d_out = d_out.astype(left.dtype)
    d_left = _multiply(f"{out_axes},{right_axes}->{left_axes}", left.dtype, d_out, right.astype(left.dtype))
    d_right = _multiply(f"{out_axes},{left_axes}->{right_axes}", right.dtype, d_out, left)
    return d_left, d_right


_einsum_16_bits.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _multiply(spec: str, dtype: DTypeLike, left: Array, right: Array) -> Array:
    return jax.lax.platform_dependent(
        left,
        right,
        cpu=lambda left, right: _multiply_on_cpu(spec, left, right).astype(dtype),
        default=functools.partial(jnp.einsum, spec, preferred_element_type=dtype),
    )


def _multiply_on_cpu(spec: str, left: Array, right: Array) -> Array:
    """The one form that XLA runs on a CPU's bf16 instructions: an fp32 result, and a sum over the left's last axis.

    For any other, it converts both operands to fp32.
    """
    left_axes, right_axes, out_axes = re.split(",|->", spec)
    batch = "".join(axis for axis in left_axes if axis in right_axes and axis in out_axes)
    summed = "".join(axis for axis in left_axes if axis not in out_axes)
    rows = "".join(axis for axis in left_axes if axis not in right_axes)
    columns = "".join(axis for axis in right_axes if axis not in left_axes)
    ordered = batch + rows + summed
    left = _row_major(jnp.einsum(f"{left_axes}->{ordered}", left))
    axes = [([*map(ordered.index, group)], [*map(right_axes.index, group)]) for group in (summed, batch)]
    out = jax.lax.dot_general(left, _row_major(right), (axes[0], axes[1]), preferred_element_type=jnp.float32)
    return jnp.einsum(f"{batch}{rows}{columns}->{out_axes}", _row_major(out))


def _row_major(x: Array) -> Array:
    """Keeps XLA from folding a transpose of `x` into the matmul next to it, which a barrier does not."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
