"""Matrix multiplication that has the same precision on every device, and its fastest forms for a linear layer."""

import functools
import re
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Integers = TypeVar("Integers", int, Array)

FEW_ROWS = 64
"""With up to this many input rows, a matmul is memory-bound: it takes as long as reading the weight matrix does."""


def einsum(spec: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """Computes an einsum in the dtype of `left`, and returns the result in `dtype` (by default that of `left`).

    fp32 operands are multiplied in full fp32, also on a GPU, whose default is TF32.
    """
    if left.dtype == jnp.float32:
        return jnp.einsum(spec, left, right.astype(left.dtype), precision="highest", preferred_element_type=dtype)
    return _einsum_16_bits(spec, jnp.dtype(dtype or left.dtype), left, right)


def linear(
    x: Float[Array, "*batch inputs"], matrix: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "*batch outputs"]:
    """Computes `x @ matrix.T`.

    A CPU repacks the right operand of every matmul. So when `x` has few rows, as in decoding, the matrix is made the
    left operand.
    """
    # With more than two axes, XLA would copy a transposed operand to compute the matrix's gradient.
    rows = x.reshape(-1, x.shape[-1])  # [tokens, inputs]
    if len(rows) == 1 and x.dtype == jnp.bfloat16:  # a CPU uses its bf16 instructions only from two rows on
        out = linear(jnp.pad(rows, ((0, 1), (0, 0))), matrix, dtype)[0]
    elif len(rows) == 1:
        out = einsum("oi,i->o", matrix.astype(x.dtype), rows[0], dtype)
    elif len(rows) <= FEW_ROWS:
        transposed = einsum("oi,ti->ot", matrix.astype(x.dtype), rows, dtype)
        out = jax.lax.optimization_barrier(transposed).T  # without the barrier, XLA swaps the operands back
    else:
        out = einsum("ti,oi->to", rows, matrix, dtype)
    return out.reshape(*x.shape[:-1], -1)


def scale_into_fp16(largest: Float[Array, ""]) -> Float[Array, ""]:
    """Returns a factor that moves `largest` near the top of fp16's range, so that smaller values do not underflow."""
    return 2**14 / jnp.maximum(largest, 1e-20)


def to_bits(x: Array) -> Array:
    """Returns a bf16 array as uint16, and any other array as it is.

    XLA's CPU backend converts a whole bf16 array to fp32 to read or write a slice of it. It leaves integers alone.
    """
    return x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(x: Array) -> Array:
    """Undoes `to_bits`."""
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def ceil_div(numerator: Integers, denominator: int) -> Integers:
    """Divides and rounds up."""
    return -(-numerator // denominator)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _einsum_16_bits(spec: str, dtype: DTypeLike, left: Array, right: Array) -> Array:
    """Computes a bf16 or fp16 einsum whose gradients are 16-bit matmuls too.

    If the result is fp32, so is its gradient, and autodiff would run the backward matmuls in fp32.
    """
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
    """Rewrites an einsum into the only form for which XLA uses a CPU's bf16 instructions.

    That form has an fp32 result, and contracts the last axis of the left operand. For any other form, XLA converts
    both operands to fp32.
    """
    left_axes, right_axes, out_axes = re.split(",|->", spec)
    in_both = [axis for axis in left_axes if axis in right_axes]
    batch = "".join(axis for axis in in_both if axis in out_axes)
    contracted = "".join(axis for axis in left_axes if axis not in out_axes)
    rows = "".join(axis for axis in left_axes if axis not in right_axes)
    columns = "".join(axis for axis in right_axes if axis not in left_axes)
    reordered = batch + rows + contracted

    def positions_in_operands(axes: str) -> tuple[list[int], list[int]]:
        return [reordered.index(axis) for axis in axes], [right_axes.index(axis) for axis in axes]

    left = _row_major(jnp.einsum(f"{left_axes}->{reordered}", left))
    dimensions = (positions_in_operands(contracted), positions_in_operands(batch))
    out = jax.lax.dot_general(left, _row_major(right), dimensions, preferred_element_type=jnp.float32)
    return jnp.einsum(f"{batch}{rows}{columns}->{out_axes}", _row_major(out))


def _row_major(x: Array) -> Array:
    """Keeps XLA from folding a transpose of `x` into the adjacent matmul. An optimization barrier does not do that."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
