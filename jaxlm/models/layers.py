"""The basic layers: linear layers, embeddings, norms, MLPs and dropout.

Matrices are stored as (outputs, inputs), as in PyTorch. That is also the faster layout on a CPU.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.kernels.matmul import linear
from jaxlm.models.remat import save_for_backward
from jaxlm.models.weights import AdapterParam, AdapterVariable, Role, parameter

_MAX_ROWS_UNFUSED = 256  # with so few, concatenating the weights takes longer than it saves


class Linear(nnx.Module):
    """A linear layer that computes in the dtype of its input. Its `weight` is (outputs, inputs), as in PyTorch."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False, role: Role = "matrix") -> None:
        self.weight = parameter(outputs, inputs, role=role)
        self.bias = parameter(outputs, role="bias") if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        products = {name: linear(x, matrix) for name, matrix in self.input_matrices.items()}
        return save_for_backward(self.combine(products))

    @property
    def input_matrices(self) -> dict[str, Float[Array, "_ inputs"]]:
        """The matrices by which the input is multiplied. LoRA has a second one."""
        return {"weight": self.weight[...]}

    def combine(self, products: dict[str, Float[Array, "*batch _"]]) -> Float[Array, "*batch outputs"]:
        """Turns the input's products with `input_matrices` into the layer's output."""
        product = products["weight"]
        if self.bias is None:
            return product
        return product + self.bias[...].astype(product.dtype)

    @property
    def effective_weight(self) -> Float[Array, "outputs inputs"]:
        """The weight, with an adapter's update merged into it if the layer has one."""
        return self.weight[...]


def has_own_call(layer: nnx.Module) -> bool:
    """Whether a user's layer may compute something other than a `Linear` with the same weights would."""
    return type(layer).__call__ is not Linear.__call__


def fused_linear(layers: Sequence[Linear], x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch all_outputs"]:
    """Applies several linear layers to the same input in one matmul, and returns their outputs concatenated.

    The gradient of `x` is then also one matmul, instead of a sum of several. LoRA's A matrices share a second matmul.
    If they joined the first, the backward pass would also compute the frozen weights' gradient.
    """
    if any(map(has_own_call, layers)) or math.prod(x.shape[:-1]) <= _MAX_ROWS_UNFUSED:
        return jnp.concatenate([layer(x) for layer in layers], axis=-1)
    matrices = [layer.input_matrices for layer in layers]
    products: list[dict[str, Array]] = [{} for _ in layers]
    for name in sorted(set().union(*matrices)):
        owners = [index for index, of_layer in enumerate(matrices) if name in of_layer]
        results = _multiply_by_each(x, [matrices[index][name] for index in owners])
        for index, result in zip(owners, results, strict=True):
            products[index][name] = result
    outputs = [layer.combine(of_layer) for layer, of_layer in zip(layers, products, strict=True)]
    return jnp.concatenate(outputs, axis=-1)


def _multiply_by_each(x: Float[Array, "*batch inputs"], matrices: list[Float[Array, "_ inputs"]]) -> list[Array]:
    ends = list(itertools.accumulate(len(matrix) for matrix in matrices))
    return jnp.split(linear(x, jnp.concatenate(matrices)), ends[:-1], axis=-1)


class Embedding(nnx.Module):
    """An embedding table, which looks up a row of its (vocab, width) `weight` for each id."""

    def __init__(self, vocab: int, width: int, role: Role = "embedding") -> None:
        self.weight = parameter(vocab, width, role=role)

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return jnp.take(self.effective_weight, ids, axis=0)

    @property
    def effective_weight(self) -> Float[Array, "vocab embed"]:
        """The weight, with an adapter's rows put into it if the layer has any."""
        return self.weight[...]


class SoftPrompt(nnx.Module):
    """Trainable vectors that go before the embeddings of every row, as in prompt tuning.

    `start` keeps their initial values, so that a run can log how far they have moved.
    """

    def __init__(self, length: int, width: int) -> None:
        self.weight = AdapterParam(jax.ShapeDtypeStruct((length, width), jnp.float32), role="table")
        self.start = AdapterVariable(jax.ShapeDtypeStruct((length, width), jnp.float32))
        self.length = length


class RMSNorm(nnx.Module):
    """RMS normalization over the last axis. It computes in fp32, and returns the dtype of its input."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, role="norm")
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        x32 = x.astype(jnp.float32).reshape(-1, x.shape[-1])  # on a CPU, sums over [1, time, embed] are slow
        scale = jax.lax.rsqrt(jnp.square(x32).mean(-1, keepdims=True) + self.eps)
        return (x32 * scale * self.gain).astype(x.dtype).reshape(x.shape)

    @property
    def gain(self) -> Float[Array, " embed"]:
        return self.weight[...]


class OffsetRMSNorm(RMSNorm):
    """Gemma's RMS normalization, which scales by `1 + weight`. So its weight starts at 0."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, role="norm", fill=0)
        self.eps = eps

    @property
    def gain(self) -> Float[Array, " embed"]:
        return 1 + self.weight[...]


class LayerNorm(nnx.Module):
    """Layer normalization over the last axis, with a bias. It computes in fp32, and returns the dtype of its input."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, role="norm")
        self.bias = parameter(width, role="bias")
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        x32 = x.astype(jnp.float32)
        normalized = (x32 - x32.mean(-1, keepdims=True)) * jax.lax.rsqrt(x32.var(-1, keepdims=True) + self.eps)
        return (normalized * self.weight[...] + self.bias[...]).astype(x.dtype)


NORMS: dict[str, type[RMSNorm | LayerNorm]] = {"rms": RMSNorm, "offset_rms": OffsetRMSNorm, "layer": LayerNorm}


class GeluMLP(nnx.Module):
    """The feed-forward layer of GPT-2 and BERT. With `approximate`, it uses GELU's tanh approximation."""

    def __init__(self, width: int, inner: int, approximate: bool = False) -> None:
        self.approximate = approximate
        self.up_proj = Linear(width, inner, bias=True)
        self.down_proj = Linear(inner, width, bias=True)

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down_proj(nnx.gelu(self.up_proj(x), approximate=self.approximate))


class GatedMLP(nnx.Module):
    """Llama's SwiGLU feed-forward layer, which computes `down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class GatedGeluMLP(GatedMLP):
    """Gemma's GeGLU feed-forward layer, which uses GELU's tanh approximation."""

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        gate = nnx.gelu(self.gate_proj(x).astype(jnp.float32), approximate=True)
        return self.down_proj((gate * self.up_proj(x)).astype(x.dtype))


def swiglu(gate: Float[Array, "*batch inner"], up: Float[Array, "*batch inner"]) -> Float[Array, "*batch inner"]:
    """Computes `silu(gate) * up` in fp32, and rounds once. In bf16, a CPU would convert after every operation."""
    return (nnx.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


def dropout(
    x: Float[Array, "batch *rest"], rate: float, keys: Key[Array, " batch"] | None
) -> Float[Array, "batch *rest"]:
    """Applies dropout, or does nothing if `keys` is None.

    Each row has its own key, so the result does not depend on how rows are split among devices or micro-batches.
    """
    if keys is None or not rate:
        return x
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(kept, x / (1 - rate), 0)


def fold_in(keys: Key[Array, " batch"] | None, number: int | Array) -> Key[Array, " batch"] | None:
    """Derives a new key for each row. Different numbers give independent keys."""
    if keys is None:
        return None
    return jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)
