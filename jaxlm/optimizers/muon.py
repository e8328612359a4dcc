"""Muon's update direction: Nesterov momentum, made nearly orthogonal by Newton-Schulz iterations.

Matrices of the same shape are stacked, so that a model of any depth needs only a few batched matmuls.
"""

import collections
import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxlm.config import OptimizerConfig
from jaxlm.kernels.matmul import einsum
from jaxlm.models.weights import Weights
from jaxlm.parallel.fsdp import map_over_devices

Stack = Float[Array, "matrices outputs inputs"]

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Keller Jordan's, as in torch.optim.Muon
_ITERATIONS = 5
_EPS = 1e-8
# Muon's updates are scaled to this RMS, so that the same learning rate suits Muon and AdamW (arXiv 2502.16982).
_ADAMW_UPDATE_RMS = 0.2


def muon_directions(
    config: OptimizerConfig, gradients: Weights, momentum: Weights, dtype: str, mesh: Mesh | None
) -> tuple[Weights, Weights]:
    """Returns the update directions and the new momentum, both in fp32. The iterations run in `dtype`."""
    beta = config.muon_momentum
    momentum = {name: beta * momentum[name] + (1 - beta) * gradient for name, gradient in gradients.items()}
    nesterov = {name: beta * momentum[name] + (1 - beta) * gradient for name, gradient in gradients.items()}

    names_by_shape = collections.defaultdict(list)
    for name in sorted(nesterov):
        names_by_shape[nesterov[name].shape[-2:]].append(name)

    # Until they are normalized, gradients are too small for fp16.
    stack_dtype = "float32" if dtype == "float16" else dtype
    orthogonalize = functools.partial(_orthogonalize, dtype=dtype)
    directions = {}
    for (outputs, inputs), names in names_by_shape.items():
        # An ordinary matrix becomes a stack of one. The experts' matrices already are a stack.
        parts = [nesterov[name].reshape(-1, outputs, inputs).astype(stack_dtype) for name in names]
        stack = map_over_devices(orthogonalize, jnp.concatenate(parts), mesh)
        ends = list(itertools.accumulate(len(part) for part in parts))
        scale = _update_scale(config, outputs, inputs)
        for name, part in zip(names, jnp.split(stack, ends[:-1]), strict=True):
            directions[name] = scale * part.reshape(nesterov[name].shape).astype(jnp.float32)
    return directions, momentum


@functools.partial(jax.jit, static_argnames="dtype")
def _orthogonalize(stack: Stack, dtype: str) -> Stack:
    """Moves the singular values of each matrix close to 1."""
    stack = stack.astype(jnp.float32)
    x = (stack / (jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + _EPS)).astype(dtype)
    is_wide = x.shape[1] <= x.shape[2]
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        # Take the smaller Gram matrix: x @ x.T if x is wide, and x.T @ x if it is tall.
        gram = einsum("nik,njk->nij" if is_wide else "nki,nkj->nij", x, x)
        gram_squared = einsum("nik,nkj->nij", gram, gram, jnp.float32)
        polynomial = (b * gram.astype(jnp.float32) + c * gram_squared).astype(dtype)
        left, right = (polynomial, x) if is_wide else (x, polynomial)
        x = (a * x.astype(jnp.float32) + einsum("nik,nkj->nij", left, right, jnp.float32)).astype(dtype)
    return x


def _update_scale(config: OptimizerConfig, outputs: int, inputs: int) -> float:
    if config.muon_scaling == "original":
        return math.sqrt(max(1, outputs / inputs))
    return _ADAMW_UPDATE_RMS * math.sqrt(max(outputs, inputs))
