"""The small layers. Weights are stored as PyTorch stores them, (out, in), which is also the faster layout on a CPU."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.kernels.matmul import FEW_ROWS, linear
from jaxlm.models.execution import keep
from jaxlm.models.weights import Adapting, AdaptingParam, Role, parameter


class Linear(nnx.Module):
    """Computes in the dtype of its input. Its `weight` is (outputs, inputs)."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False, role: Role = "matrix") -> None:
        self.weight = parameter(outputs, inputs, role=role)
        self.bias = parameter(outputs, role="bias") if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return keep(self.finish(x, linear(x, self.weight[...])))

    def finish(self, x: Float[Array, "*batch inputs"], y: Float[Array, "*batch outputs"]) -> Array:
        """The output, from the input and its product with the weight."""
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    @property
    def matrix(self) -> Float[Array, "outputs inputs"]:
        """All that an input is multiplied by."""
        return self.weight[...]


def apply_together(layers: Sequence[Linear], x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
    """The layers' outputs side by side. As one matmul, the gradient of `x` is one too, and not a sum of several."""
    if math.prod(x.shape[:-1]) <= FEW_ROWS:  # joining the weights would take longer than the products
        return jnp.concatenate([layer(x) for layer in layers], axis=-1)
    weights = [layer.weight[...] for layer in layers]
    ends = list(itertools.accumulate(map(len, weights)))
    products = jnp.split(linear(x, jnp.concatenate(weights)), ends[:-1], axis=-1)
    return jnp.concatenate([layer.finish(x, y) for layer, y in zip(layers, products, strict=True)], axis=-1)


class Embedding(nnx.Module):
    """A row of its `weight` for each id."""

    def __init__(self, vocab: int, width: int, role: Role = "embedding") -> None:
        self.weight = parameter(vocab, width, role=role)

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return jnp.take(self.matrix, ids, axis=0)

    @property
    def matrix(self) -> Float[Array, "vocab embed"]:
        return self.weight[...]


class SoftPrompt(nnx.Module):
    def __init__(self, length: int, width: int) -> None:
        self.weight = AdaptingParam(jax.ShapeDtypeStruct((length, width), jnp.float32), role="table")
        self.start = Adapting(jax.ShapeDtypeStruct((length, width), jnp.float32))
        self.length = length


class RMSNorm(nnx.Module):
    """Over the last axis, in fp32."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, role="norm")
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (wide * scale * self.gain).astype(x.dtype)

    @property
    def gain(self) -> Float[Array, " embed"]:
        return self.weight[...]


class OffsetRMSNorm(RMSNorm):
    """Gemma's, whose weight is the gain less one."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, role="norm", fill=0)
        self.eps = eps

    @property
    def gain(self) -> Float[Array, " embed"]:
        return 1 + self.weight[...]


class LayerNorm(nnx.Module):
    """Over the last axis, in fp32, with a bias."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, role="norm")
        self.bias = parameter(width, role="bias")
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        wide = x.astype(jnp.float32)
        standard = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + self.eps)
        return (standard * self.weight[...] + self.bias[...]).astype(x.dtype)


NORMS: dict[str, type[RMSNorm | LayerNorm]] = {"rms": RMSNorm, "offset_rms": OffsetRMSNorm, "layer": LayerNorm}


class GeluMLP(nnx.Module):
    def __init__(self, width: int, inner: int, by_tanh: bool = False) -> None:
        self.by_tanh = by_tanh
        self.up_proj = Linear(width, inner, bias=True)
        self.down_proj = Linear(inner, width, bias=True)

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down_proj(nnx.gelu(self.up_proj(x), approximate=self.by_tanh))


class GatedMLP(nnx.Module):
    """SwiGLU feed-forward layer."""

    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class GatedGeluMLP(GatedMLP):
    """GeGLU, with GELU's approximation by tanh."""

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        gate = nnx.gelu(self.gate_proj(x).astype(jnp.float32), approximate=True)
        return self.down_proj((gate * self.up_proj(x)).astype(x.dtype))


def dropout(x: Float[Array, "batch *rest"], rate: float, keys: Key[Array, " batch"] | None) -> Array:
    """With a key for each row, the result does not depend on how rows are split among devices or micro-batches."""
    if keys is None or not rate:
        return x
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(kept, x / (1 - rate), 0)


def fold_in(keys: Key[Array, " batch"] | None, number: int) -> Key[Array, " batch"] | None:
    return None if keys is None else jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)


def swiglu(gate: Array, up: Array) -> Array:
    """In fp32, with one rounding at the end. A CPU would convert to bf16 and back after each operation."""
    return (nnx.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)
