"""The one matmul, so that precision means the same on every device."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array


def contract(spec: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum in the dtype of `left`, with a result in `dtype`. fp32 stays fp32, where a GPU would take TF32."""
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right.astype(left.dtype), precision=precision, preferred_element_type=dtype)
