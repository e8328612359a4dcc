"""The one matmul, so that precision means the same on every device, and its fastest forms for a linear layer."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_FEW_ROWS = 64


def contract(spec: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum in the dtype of `left`, with a result in `dtype`. fp32 stays fp32, where a GPU would take TF32."""
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right.astype(left.dtype), precision=precision, preferred_element_type=dtype)


def project(
    x: Float[Array, "*batch inputs"], matrix: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "*batch outputs"]:
    """`x @ matrix.T`. A CPU repacks the right operand of each matmul, so with few rows the matrix goes on the left."""
    rows = x.reshape(-1, x.shape[-1])  # with more axes, XLA copies a transposed operand for the matrix's gradient
    if len(rows) == 1:
        out = contract("oi,i->o", matrix.astype(x.dtype), rows[0], dtype)
    elif len(rows) <= _FEW_ROWS:  # without the barrier, XLA swaps the operands back
        out = jax.lax.optimization_barrier(contract("oi,ti->ot", matrix.astype(x.dtype), rows, dtype)).T
    else:
        out = contract("ti,oi->to", rows, matrix, dtype)
    return out.reshape(*x.shape[:-1], -1)
